//! TCP for oxccl, over IPv4 and IPv6.

mod address;
mod door;
mod interfaces;
mod stream;

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use oxccl_sdk::{
    Connection, Error, Host, Listener, Net, NetDevice, NetProperties, Plugin, PortRange, Result,
    StreamConnection, unstable::explain,
};
use socket2::{Domain, Socket, Type};

#[cfg(any(fuzzing, test))]
pub use crate::address::fuzz_socket_address;
use crate::{
    address::Address,
    door::{Door, TcpListener},
    interfaces::{Choice, Interface},
    stream::TcpStream,
};

struct Adapter {
    name: String,
    /// Its chosen address, and then one of the other version of IP, for peers that have only that.
    addresses: Vec<IpAddr>,
    door: Mutex<Weak<Door>>,
}

struct Tcp {
    adapters: Vec<Adapter>,
    /// Whether the user chose them. Otherwise routing picks the source of a connection.
    binds: bool,
    ports: PortRange,
}

fn start(host: &Host) -> Result<Box<dyn Net>> {
    let address = host.address().ok_or_else(|| Error::new("this rank has no IP address"))?;
    let (choice, all) = (Choice::new(|name| host.setting(name))?, Interface::all());
    let adapter = |chosen: Interface| Adapter {
        addresses: [chosen.address].into_iter().chain(choice.twin(&all, &chosen)).collect(),
        name: chosen.name,
        door: Mutex::default(),
    };
    let adapters = choice.for_rank(&all, address)?.into_iter().map(adapter).collect();
    let ports = host.setting("PORT_RANGE").and_then(|text| PortRange::parse(&text));
    Ok(Box::new(Tcp { adapters, binds: !choice.is_default(), ports: ports.unwrap_or_default() }))
}

/// The address that `SOCKET_IFNAME` and `SOCKET_FAMILY`, as `setting` gives them, put first on
/// this host. With neither it is `usual`.
pub fn chosen_address(setting: impl Fn(&str) -> Option<String>, usual: IpAddr) -> Result<IpAddr> {
    match Choice::new(setting)? {
        choice if choice.is_default() => Ok(usual),
        choice => Ok(choice.matching(&Interface::all(), usual)?[0].address),
    }
}

fn describe(interface: &Adapter) -> NetDevice {
    let sysfs = Path::new("/sys/class/net").join(&interface.name);
    let mut device = NetDevice::new(&interface.name);
    if let Ok(path) = fs::canonicalize(sysfs.join("device")) {
        device.pci_path = path.display().to_string();
    }
    let speed = fs::read_to_string(sysfs.join("speed")).unwrap_or_default();
    device.speed = speed.trim().parse().unwrap_or(0);
    device
}

fn socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

impl Net for Tcp {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 0, one_way: false, needs_registration: false }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(self.adapters.iter().map(describe).collect())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        let adapter = &self.adapters[device];
        let mut latest = adapter.door.lock().unwrap_or_else(PoisonError::into_inner);
        let open = || Door::open(&adapter.addresses, self.ports).map(Arc::new);
        let door = latest.upgrade().map_or_else(open, Ok)?;
        *latest = Arc::downgrade(&door);
        Ok(Box::new(TcpListener::at(door)?))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let (address, own) = (Address::parse(address)?, &self.adapters[device].addresses);
        let (place, source) = address.route_from(own);
        let connect = || {
            let socket = socket(place)?;
            if self.binds {
                socket.bind(&SocketAddr::new(source.unwrap_or(own[0]), 0).into())?;
            }
            match socket.connect(&place.into()) {
                Err(e) if e.raw_os_error() != Some(libc::EINPROGRESS) => Err(e),
                _ => TcpStream::new(socket, Some((place, address.token))),
            }
        };
        let failed =
            |e| Error::new(format!("cannot connect to {place} from {}: {}", own[0], explain(e)));
        Ok(Box::new(StreamConnection::new(connect().map_err(failed)?)))
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("socket").net(start)
}

// Programs link this copy in, so it exports no entry.
oxccl_sdk::plugin!(plugin(), export_if = any());
