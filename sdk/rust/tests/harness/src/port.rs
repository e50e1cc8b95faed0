//! A port for a job to meet at.

use std::net::{TcpListener, TcpStream};

/// A loopback port that the kernel gives to nobody else for a minute: a connection to it has just
/// closed, and only a listener that asks for it by number can take it meanwhile.
pub fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let _client = TcpStream::connect(address).unwrap();
    drop(listener.accept().unwrap());
    address.port()
}
