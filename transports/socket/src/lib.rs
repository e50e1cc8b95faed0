//! TCP for oxccl, over IPv4 and IPv6.

mod interfaces;
mod stream;

use std::{
    fs,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use oxccl_sdk::{
    Connection, Error, Host, Listener, Net, NetDevice, NetProperties, Plugin, Result,
    StreamConnection,
};
use socket2::{Domain, Socket, Type};

use crate::{
    interfaces::{Choice, Interface},
    stream::TcpStream,
};

struct Tcp {
    interfaces: Vec<Interface>,
    /// Whether the user chose them. Otherwise routing picks the source of a connection.
    binds: bool,
}

fn start(host: &Host) -> Result<Box<dyn Net>> {
    let address = host.address().ok_or_else(|| Error::new("this rank has no IP address"))?;
    let choice = Choice::new(|name| host.setting(name))?;
    let interfaces = choice.for_rank(&Interface::all(), address)?;
    Ok(Box::new(Tcp { interfaces, binds: !choice.is_default() }))
}

/// The address that `SOCKET_IFNAME` and `SOCKET_FAMILY`, as `setting` gives them, put first on
/// this host. With neither it is `usual`.
pub fn chosen_address(setting: impl Fn(&str) -> Option<String>, usual: IpAddr) -> Result<IpAddr> {
    match Choice::new(setting)? {
        choice if choice.is_default() => Ok(usual),
        choice => Ok(choice.matching(&Interface::all(), usual)?[0].address),
    }
}

fn describe(interface: &Interface) -> NetDevice {
    let sysfs = Path::new("/sys/class/net").join(&interface.name);
    let mut device = NetDevice::new(&interface.name);
    if let Ok(path) = fs::canonicalize(sysfs.join("device")) {
        device.pci_path = path.display().to_string();
    }
    let speed = fs::read_to_string(sysfs.join("speed")).unwrap_or_default();
    device.speed = speed.trim().parse().unwrap_or(0);
    device
}

fn socket(address: SocketAddr) -> Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
        .map_err(|e| Error::new(format!("cannot open a socket for {address}: {e}")))
}

impl Net for Tcp {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 0, one_way: false, needs_registration: false }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(self.interfaces.iter().map(describe).collect())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        let address = SocketAddr::new(self.interfaces[device].address, 0);
        let socket = socket(address)?;
        let listening = socket.bind(&address.into()).and_then(|()| socket.listen(64));
        listening.map_err(|e| Error::new(format!("cannot listen on {}: {e}", address.ip())))?;
        Ok(Box::new(TcpListener(socket)))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let address: SocketAddr = str::from_utf8(address)?.parse()?;
        let socket = socket(address)?;
        if self.binds {
            let source = self.interfaces[device].address;
            socket.bind(&SocketAddr::new(source, 0).into()).map_err(|e| {
                Error::new(format!("cannot connect to {address} from {source}: {e}"))
            })?;
        }
        match socket.connect(&address.into()) {
            Err(e) if e.raw_os_error() != Some(libc::EINPROGRESS) => {
                Err(Error::new(format!("cannot connect to {address}: {e}")))
            }
            _ => Ok(Box::new(StreamConnection::new(TcpStream::new(socket)?))),
        }
    }
}

struct TcpListener(Socket);

impl Listener for TcpListener {
    fn address(&self) -> Result<Vec<u8>> {
        let address = self.0.local_addr()?.as_socket();
        Ok(address.ok_or_else(|| Error::new("a listener has no IP address"))?.to_string().into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        match self.0.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            Ok((socket, _)) => Ok(Some(Box::new(StreamConnection::new(TcpStream::new(socket)?)))),
            Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                Ok(None)
            }
            Err(e) => Err(Error::new(format!("cannot accept a connection: {e}"))),
        }
    }
}

oxccl_sdk::plugin!(Plugin::new("socket").net(start), export_if = feature = "export");
