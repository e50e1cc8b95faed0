//! Sockets and the choice of addresses.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
    os::fd::AsRawFd,
    time::Duration,
};

use oxccl_ip::{Interface, InterfaceChoice, PortRange};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{net::TcpStream, time::timeout};

use crate::{Error, fork::CloseOnFork};

pub(crate) type Listener = CloseOnFork<TcpListener>;
pub(crate) type Stream = CloseOnFork<TcpStream>;

/// Where the user lets a job listen.
#[derive(Clone, Debug, Default)]
pub struct ListenOptions {
    /// The ports.
    pub ports: PortRange,
    /// The interfaces whose addresses other hosts are told.
    pub interfaces: InterfaceChoice,
}

impl ListenOptions {
    /// The addresses at which other hosts may reach this one, best first.
    pub(crate) fn addresses(&self) -> Vec<IpAddr> {
        self.interfaces.advertised(&Interface::all())
    }
}

/// How long a probe of a port waits for the other host.
const PROBE: Duration = Duration::from_secs(1);

/// Listens on a free port among `ports`. It skips `reserved`, which a rendezvous server may be
/// about to bind.
pub(crate) fn listen_in(
    ip: Option<IpAddr>,
    ports: PortRange,
    reserved: Option<u16>,
) -> Result<(Listener, u16), Error> {
    let in_use = || Err(io::ErrorKind::AddrInUse.into());
    let listening =
        ports.take(|port| if Some(port) == reserved { in_use() } else { listen(ip, port) });
    listening.map_err(Error::system("listen on a free port"))
}

/// Listens at `ip`, or else on every address of both families. Port 0 picks a free one.
pub(crate) fn listen(ip: Option<IpAddr>, port: u16) -> io::Result<(Listener, u16)> {
    let open = |ip: IpAddr| CloseOnFork::new(|| bind((ip, port).into()));
    let listener = match open(ip.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
        Err(error) if ip.is_none() && error.kind() != io::ErrorKind::AddrInUse => {
            open(Ipv4Addr::UNSPECIFIED.into())
        }
        outcome => outcome,
    }?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

fn socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket(address)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

pub(crate) async fn connect(address: SocketAddr) -> io::Result<Stream> {
    let stream = CloseOnFork::new(|| {
        let socket = socket(address)?;
        // The system may give this socket a port that a listener will ask for.
        socket.set_reuse_address(true)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => TcpStream::from_std(socket.into()),
        }
    })?;
    stream.writable().await?;
    stream.take_error()?.map_or(Ok(()), Err)?;
    // TCP connects a socket to itself if its ephemeral port is the unused port that it connects to.
    if stream.local_addr()? == address {
        reset(stream);
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// The shortest round trip that the kernel has seen on a connection, or zero if it does not say.
/// Unlike a time taken here, it does not include waiting for a busy processor.
pub(crate) fn round_trip(stream: &TcpStream) -> Duration {
    /// The position of `tcpi_min_rtt` in Linux's `tcp_info`, which the libc crate lacks.
    const MIN_RTT_WORD: usize = 37;
    let mut info = [0_u32; MIN_RTT_WORD + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (socket, words) = (stream.as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes, and nothing if it fails.
    unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, words, &mut len) };
    let microseconds = Some(info[MIN_RTT_WORD]).filter(|&known| known != u32::MAX);
    Duration::from_micros(microseconds.unwrap_or(0).into())
}

/// Closes a connection with a reset, so that it leaves no `TIME_WAIT` state.
fn reset(stream: Stream) {
    SockRef::from(&*stream).set_linger(Some(Duration::ZERO)).ok();
}

/// Probes `address`, and returns whether its host answered that nothing listens there.
pub(crate) async fn is_closed(address: SocketAddr) -> bool {
    let outcome = timeout(PROBE, connect(address)).await.map(|made| made.map(reset));
    matches!(outcome, Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
}

/// The time between probes during start-up. Larger jobs probe less often.
pub(crate) fn probe_period(size: usize) -> Duration {
    Duration::from_millis(200 + size as u64)
}

/// The local address that traffic to `remote` would come from. Sends nothing.
pub(crate) fn ipv6_source(remote: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).ok()?;
    socket.connect(remote).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|ip| !ip.is_loopback())
}

/// The address at which other hosts are most likely to reach this one.
pub fn public_address() -> Result<IpAddr, Error> {
    Ok(ListenOptions::default().addresses().first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into()))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn the_kernel_reports_a_connections_round_trip() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        stream.write_all(b"nobody reads this").await.unwrap();
        let measured = round_trip(&stream);
        assert!(Duration::ZERO < measured && measured < Duration::from_secs(10), "{measured:?}");
    }
}
