//! Sockets and the choice of addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;

use crate::Error;

/// Listens at `ip`, or else on every address of both families. Port 0 picks a free one.
pub(crate) fn listen(ip: Option<IpAddr>, port: u16) -> Result<(TcpListener, u16), Error> {
    let listening = match ip {
        Some(ip) => bind((ip, port).into()),
        None => bind((Ipv6Addr::UNSPECIFIED, port).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into())),
    };
    listening.map_err(Error::system(match port {
        0 => "listen on a free port".to_owned(),
        _ => format!("open the meeting point on port {port} (is another job or rank 0 using it?)"),
    }))
}

fn bind(address: SocketAddr) -> io::Result<(TcpListener, u16)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(address.port() != 0)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    let listener = TcpListener::from(socket);
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

pub(crate) async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    // TCP joins a socket to itself if it is given the very port, unused, that it dials.
    if stream.local_addr()? == address {
        socket2::SockRef::from(&stream).set_linger(Some(std::time::Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// The local address that traffic to `remote` would come from. Sends nothing.
pub(crate) fn ipv6_source(remote: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).ok()?;
    socket.connect(remote).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|ip| !ip.is_loopback())
}

/// The address at which other hosts are most likely to reach this one.
pub fn public_address() -> Result<IpAddr, Error> {
    let interfaces = if_addrs::get_if_addrs().map_err(Error::system("list network interfaces"))?;
    let usable = interfaces.iter().filter(|interface| {
        let needs_scope = interface.ip().is_ipv6() && interface.is_link_local();
        interface.is_oper_up() && !needs_scope
    });
    let best = usable.min_by_key(|interface| {
        let bridge = ["docker", "virbr", "br-"].iter().any(|name| interface.name.starts_with(name));
        (interface.is_loopback(), bridge, interface.is_link_local(), interface.ip().is_ipv6())
    });
    Ok(best.map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip()))
}
