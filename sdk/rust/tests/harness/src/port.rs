//! A port for a job to meet at.

use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::net::{
    AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with, sockopt,
};

/// A loopback port that the kernel gives to nobody else while this process lives. Only a listener
/// that asks for the port by number can take it.
///
/// The socket that reserves the port never listens. A child that another thread is starting has a
/// copy of every descriptor until its `exec`, so a listener may keep its port after it is dropped.
pub fn free_port() -> u16 {
    let socket =
        socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    let port = SocketAddrV4::try_from(getsockname(&socket).unwrap()).unwrap().port();
    std::mem::forget(socket);
    port
}
