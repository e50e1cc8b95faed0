//! A non-blocking TCP socket as the SDK's byte stream.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    net,
    os::fd::{AsRawFd, RawFd},
};

use oxccl_sdk::{
    Stream,
    tcp::{Connector, Route},
};
use socket2::Socket;

/// Is told which route a connection took.
pub(crate) type OnConnected = Box<dyn Fn(Route) + Send>;

pub(crate) enum TcpStream {
    Connecting(Box<(Connector, OnConnected)>),
    Connected(Socket),
}

impl TcpStream {
    pub(crate) fn connected(socket: net::TcpStream) -> io::Result<Self> {
        let is_within_host =
            socket.peer_addr().ok().map(|peer| peer.ip()) == Some(socket.local_addr()?.ip());
        let socket = Socket::from(socket);
        socket.set_tcp_nodelay(true)?;
        if is_within_host {
            // There is no congestion within a host, and pacing costs time. If the system refuses,
            // its default algorithm still works.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        Ok(Self::Connected(socket))
    }

    fn socket(&mut self) -> io::Result<&mut Socket> {
        match self {
            Self::Connected(socket) => Ok(socket),
            Self::Connecting(_) => Err(ErrorKind::WouldBlock.into()),
        }
    }
}

impl Stream for TcpStream {
    fn ready(&mut self) -> io::Result<bool> {
        let Self::Connecting(connecting) = self else { return Ok(true) };
        let (connector, on_connected) = &mut **connecting;
        let polled = connector.poll().map_err(|error| io::Error::other(error.to_string()))?;
        let Some((socket, route)) = polled else { return Ok(false) };
        on_connected(route);
        *self = Self::connected(socket)?;
        Ok(true)
    }

    fn descriptor(&self) -> Option<RawFd> {
        match self {
            Self::Connecting(connecting) => connecting.0.descriptor(),
            Self::Connected(socket) => Some(socket.as_raw_fd()),
        }
    }
}

impl Read for TcpStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Read without calling `poll` first: the extra system call slows small calls by 8%.
        self.socket()?.read(buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.socket()?.read_vectored(buffers)
    }
}

impl Write for TcpStream {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        // The kernel copies the bytes. `vmsplice` would avoid that copy, but a peer could then read
        // a buffer that an abort has already returned to its owner.
        self.socket()?.send_vectored_with_flags(buffers, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn neither_end_of_a_connection_within_a_host_is_paced() {
        let listener = net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let endpoint = listener.local_addr().unwrap();
        let client = net::TcpStream::connect(endpoint).unwrap();
        for socket in [client, listener.accept().unwrap().0] {
            let mut stream = TcpStream::connected(socket).unwrap();
            assert!(stream.socket().unwrap().tcp_congestion().unwrap().starts_with(b"reno"));
        }
    }
}
