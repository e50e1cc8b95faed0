//! The `socket` plugin: TCP over IPv4 and IPv6.
//!
//! `Tcp` implements [`Net`], with one adapter per interface. A connection is a non-blocking socket
//! wrapped in the SDK's [`StreamConnection`], which adds a length prefix to each message.
//! Encryption, acknowledgements and reconnection belong to the runtime, in the
//! modules `connect` and `net` of `core/runtime/link`.

#![forbid(unsafe_code)]

mod address;
mod stream;

use std::{fs, net::IpAddr, path::Path};

use oxccl_sdk::{
    Connection, Error, Host, Listener, Net, NetDevice, NetProperties, Plugin, Result,
    StreamConnection, explain,
    tcp::{self, Acceptor, Interface, InterfaceChoice, TokenListener},
};

use crate::{address::ListenerAddress, stream::TcpStream};

#[cfg(any(fuzzing, test))]
pub use crate::address::fuzz_socket_address;

struct Adapter {
    name: String,
    /// The chosen address, then an address of the other IP version, for peers that have only that.
    addresses: Vec<IpAddr>,
    acceptor: Acceptor,
}

struct Tcp {
    adapters: Vec<Adapter>,
    /// Whether the user chose the interfaces. Otherwise routing picks a connection's source
    /// address.
    binds_source: bool,
}

fn start(host: &Host) -> Result<Box<dyn Net>> {
    let address = host.address().ok_or_else(|| Error::new("this rank has no IP address"))?;
    let choice = InterfaceChoice::new(|name| host.setting(name))?;
    let all = Interface::all();
    let adapter = |chosen: Interface| {
        let addresses =
            Vec::from_iter([chosen.address].into_iter().chain(choice.twin(&all, &chosen)));
        Adapter {
            name: chosen.name,
            acceptor: Acceptor::new(addresses.clone(), host.ports()),
            addresses,
        }
    };
    let adapters = choice.for_rank(&all, address)?.into_iter().map(adapter).collect();
    Ok(Box::new(Tcp { adapters, binds_source: !choice.is_default() }))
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

impl Net for Tcp {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 0, one_way: false, needs_registration: false }
    }

    fn is_ip(&self) -> bool {
        true
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(self.adapters.iter().map(describe).collect())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        Ok(Box::new(TcpListener(self.adapters[device].acceptor.listen()?)))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let address = ListenerAddress::parse(address)?;
        let own = &self.adapters[device].addresses;
        let (endpoint, source) = address.route_from(own);
        let socket = tcp::connect(endpoint, self.binds_source.then(|| source.unwrap_or(own[0])));
        let stream = socket
            .and_then(|socket| TcpStream::new(socket.into(), Some((endpoint, address.token))));
        let failed =
            |e| Error::new(format!("cannot connect to {endpoint} from {}: {}", own[0], explain(e)));
        Ok(Box::new(StreamConnection::new(stream.map_err(failed)?)))
    }
}

struct TcpListener(TokenListener);

impl Listener for TcpListener {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(ListenerAddress { token: self.0.token(), endpoints: self.0.places() }.to_string().into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let Some(socket) = self.0.accept()? else { return Ok(None) };
        Ok(Some(Box::new(StreamConnection::new(TcpStream::new(socket.into(), None)?))))
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    // Revision 0 had no `is_ip`, so its links would not be encrypted.
    Plugin::new("socket").revision(1).net(start)
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
