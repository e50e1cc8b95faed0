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
    /// Where it is connecting to, and what is still to be sent of that listener's token.
    greeting: Option<(SocketAddr, Vec<u8>)>,
}

impl TcpStream {
    /// A socket that was accepted, or that is `connecting`.
    pub(crate) fn new(socket: Socket, connecting: Option<(SocketAddr, Token)>) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let peer =
            connecting.map(|(place, _)| place).or_else(|| socket.peer_addr().ok()?.as_socket());
        let own = socket.local_addr()?.as_socket();
        if own.zip(peer).is_some_and(|(own, peer)| own.ip() == peer.ip()) {
            // Nothing within a host is congested, and pacing costs time. Where the system refuses
            // this, its own choice serves.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        let greeting = connecting.map(|(place, token)| (place, token.to_le_bytes().into()));
        Ok(Self { socket, greeting })
    }
}

impl Stream for TcpStream {
    fn ready(&mut self) -> io::Result<bool> {
        let Some((place, token)) = &mut self.greeting else { return Ok(true) };
        match self.socket.send_with_flags(token, libc::MSG_NOSIGNAL) {
            Ok(sent) => _ = token.drain(..sent),
            Err(e) if e.kind() == ErrorKind::WouldBlock => {}
            Err(e) => return Err(io::Error::other(format!("cannot connect to {place}: {e}"))),
        }
        Ok(self.greeting.take_if(|greeting| greeting.1.is_empty()).is_some())
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.socket.as_raw_fd())
    }
}

impl Read for TcpStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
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
        let place = listener.local_addr().unwrap();
        let caller = net::TcpStream::connect(place).unwrap();
        for (socket, connecting) in
            [(caller, Some((place, 0))), (listener.accept().unwrap().0, None)]
        {
            let stream = TcpStream::new(socket.into(), connecting).unwrap();
            assert!(stream.socket.tcp_congestion().unwrap().starts_with(b"reno"));
        }
    }
}
