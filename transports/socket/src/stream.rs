//! A non-blocking TCP socket as the SDK's byte stream.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    net::SocketAddr,
    os::fd::{AsRawFd, RawFd},
};

use oxccl_sdk::{Stream, tcp::Token};
use socket2::Socket;

pub(crate) struct TcpStream {
    socket: Socket,
    /// While connecting: the endpoint, and the unsent bytes of its listener's token.
    unsent_token: Option<(SocketAddr, Vec<u8>)>,
}

impl TcpStream {
    /// Wraps a socket that was accepted, or that is `connecting`.
    pub(crate) fn new(socket: Socket, connecting: Option<(SocketAddr, Token)>) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let peer = connecting
            .map(|(endpoint, _)| endpoint)
            .or_else(|| socket.peer_addr().ok()?.as_socket());
        let own = socket.local_addr()?.as_socket();
        if own.zip(peer).is_some_and(|(own, peer)| own.ip() == peer.ip()) {
            // There is no congestion within a host, and pacing costs time. If the system refuses,
            // its default algorithm still works.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        let unsent_token =
            connecting.map(|(endpoint, token)| (endpoint, token.to_le_bytes().into()));
        Ok(Self { socket, unsent_token })
    }
}

impl Stream for TcpStream {
    fn ready(&mut self) -> io::Result<bool> {
        let Some((endpoint, token)) = &mut self.unsent_token else { return Ok(true) };
        match self.socket.send_with_flags(token, libc::MSG_NOSIGNAL) {
            Ok(sent) => _ = token.drain(..sent),
            Err(e) if e.kind() == ErrorKind::WouldBlock => {}
            Err(e) => return Err(io::Error::other(format!("cannot connect to {endpoint}: {e}"))),
        }
        Ok(self.unsent_token.take_if(|unsent_token| unsent_token.1.is_empty()).is_some())
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.socket.as_raw_fd())
    }
}

impl Read for TcpStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Read without calling `poll` first: the extra system call slows small calls by 8%.
        self.socket.read(buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.socket.read_vectored(buffers)
    }
}

impl Write for TcpStream {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        // The kernel copies the bytes. `vmsplice` would avoid that copy, but a peer could then read
        // a buffer that an abort has already returned to its owner.
        self.socket.send_vectored_with_flags(buffers, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::{self, Ipv4Addr};

    use super::*;

    #[test]
    fn neither_end_of_a_connection_within_a_host_is_paced() {
        let listener = net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let endpoint = listener.local_addr().unwrap();
        let client = net::TcpStream::connect(endpoint).unwrap();
        for (socket, connecting) in
            [(client, Some((endpoint, 0))), (listener.accept().unwrap().0, None)]
        {
            let stream = TcpStream::new(socket.into(), connecting).unwrap();
            assert!(stream.socket.tcp_congestion().unwrap().starts_with(b"reno"));
        }
    }
}
