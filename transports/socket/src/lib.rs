//! TCP for oxccl, over IPv4 and IPv6.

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

use crate::stream::TcpStream;

/// TCP from the address at which the other ranks are known to reach this one.
struct Tcp {
    address: IpAddr,
}

fn start(host: &Host) -> Result<Box<dyn Net>> {
    let address = host.address().ok_or_else(|| Error::new("this rank has no IP address"))?;
    Ok(Box::new(Tcp { address }))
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
        // Listing interfaces is barred in some sandboxes, and TCP works without their names.
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let Some(interface) = interfaces.into_iter().find(|i| i.ip() == self.address) else {
            return Ok(vec![NetDevice::new(self.address.to_string())]);
        };
        let sysfs = Path::new("/sys/class/net").join(&interface.name);
        let mut device = NetDevice::new(interface.name);
        if let Ok(path) = fs::canonicalize(sysfs.join("device")) {
            device.pci_path = path.display().to_string();
        }
        let speed = fs::read_to_string(sysfs.join("speed")).unwrap_or_default();
        device.speed = speed.trim().parse().unwrap_or(0);
        Ok(vec![device])
    }

    fn listen(&self, _device: usize) -> Result<Box<dyn Listener>> {
        let address = SocketAddr::new(self.address, 0);
        let socket = socket(address)?;
        let listening = socket.bind(&address.into()).and_then(|()| socket.listen(64));
        listening.map_err(|e| Error::new(format!("cannot listen on {}: {e}", self.address)))?;
        Ok(Box::new(TcpListener(socket)))
    }

    fn connect(&self, _device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let address: SocketAddr = str::from_utf8(address)?.parse()?;
        let socket = socket(address)?;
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
