//! The `socket` plugin: TCP over IPv4 and IPv6.
//!
//! `Tcp` implements [`Net`], with one adapter per interface. A connection is a non-blocking socket
//! wrapped in the SDK's [`StreamConnection`], which adds a length prefix to each message.
//! Encryption, acknowledgements and reconnection belong to the runtime, in the
//! modules `connect` and `net` of `core/runtime/link`.

#![forbid(unsafe_code)]

mod address;
mod stream;

use std::{fs, net::SocketAddr, path::Path};

use oxccl_sdk::{
    Connection, Error, Host, Listener, LogLevel, Net, NetDevice, NetProperties, Plugin, Result,
    StreamConnection,
    tcp::{Acceptor, Connector, Interface, InterfaceChoice, Route, TokenListener},
};

use crate::{address::ListenerAddress, stream::TcpStream};

#[cfg(any(fuzzing, test))]
pub use crate::address::fuzz_socket_address;

struct Adapter {
    interface: Interface,
    acceptor: Acceptor,
}

struct Tcp {
    adapters: Vec<Adapter>,
    choice: InterfaceChoice,
    /// Each address of the interfaces that the user chose. With no such choice there is none, and
    /// routing picks a connection's source address.
    sources: Vec<Interface>,
    host: Host,
}

fn start(host: &Host) -> Result<Box<dyn Net>> {
    let address = host.address().ok_or_else(|| Error::new("this rank has no IP address"))?;
    let choice = InterfaceChoice::new(|name| host.setting(name))?;
    let all = Interface::all();
    let mut adapters = Vec::new();
    let mut sources = Vec::new();
    for interface in choice.for_rank(&all, address)? {
        let acceptor = if choice.has_pattern() {
            // Each adapter keeps to its interface. The twin serves peers of the other IP version.
            let twin = choice.twin(&all, &interface);
            sources.push(interface.clone());
            sources.extend(all.iter().find(|other| Some(other.address) == twin).cloned());
            Acceptor::new([interface.address].into_iter().chain(twin).collect(), host.ports())
        } else {
            Acceptor::for_rank(host, interface.address)?
        };
        adapters.push(Adapter { interface, acceptor });
    }
    Ok(Box::new(Tcp { adapters, choice, sources, host: host.clone() }))
}

impl Tcp {
    /// The routes from `adapter` to a listener at `places`, best first.
    fn routes(&self, adapter: &Adapter, mut places: Vec<SocketAddr>) -> Vec<Route> {
        if self.sources.is_empty() {
            // A job on one host stays on its loopback address, whatever the settings.
            places.retain(|it| it.ip().is_loopback() || self.choice.allows_family_of(it.ip()));
            return Route::to_each(&places);
        }
        // The hosts may name or order their interfaces differently, so any chosen interface may be
        // the one that reaches the listener. One on the listener's subnet is the most likely.
        let pairs = self.sources.iter().flat_map(|from| places.iter().map(move |to| (from, *to)));
        let mut pairs =
            Vec::from_iter(pairs.filter(|(from, to)| from.address.is_ipv6() == to.is_ipv6()));
        pairs.sort_by_key(|(from, to)| {
            (!from.is_on_subnet_of(to.ip()), from.name != adapter.interface.name)
        });
        pairs.into_iter().map(|(from, place)| Route { place, source: Some(from.address) }).collect()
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

impl Net for Tcp {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 0, one_way: false, needs_registration: false }
    }

    fn is_ip(&self) -> bool {
        true
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(self.adapters.iter().map(|adapter| describe(&adapter.interface)).collect())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        Ok(Box::new(TcpListener(self.adapters[device].acceptor.listen()?)))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let ListenerAddress { token, endpoints } = ListenerAddress::parse(address)?;
        let routes = self.routes(&self.adapters[device], endpoints);
        let best = routes.first().copied();
        let host = self.host.clone();
        let on_connected = move |route: Route| {
            if let Some(best) = best.filter(|best| *best != route) {
                host.log(LogLevel::INFO, &format!("connected to {route}, and not to {best}"));
                let text = "a link uses a later address of its peer, since the first did not answer, \
                            and may be slower. NCCL_DEBUG=INFO names both, and NCCL_SOCKET_IFNAME \
                            chooses the interfaces";
                host.log(LogLevel::WARN, text);
            }
        };
        let stream = TcpStream::Connecting(Box::new((
            Connector::new(routes, token)?,
            Box::new(on_connected),
        )));
        Ok(Box::new(StreamConnection::new(stream)))
    }
}

struct TcpListener(TokenListener);

impl Listener for TcpListener {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(ListenerAddress { token: self.0.token(), endpoints: self.0.places() }.to_string().into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let Some(socket) = self.0.accept()? else { return Ok(None) };
        Ok(Some(Box::new(StreamConnection::new(TcpStream::connected(socket)?))))
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    // Revision 0 had no `is_ip`, so its links would not be encrypted.
    Plugin::new("socket").revision(1).net(start)
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
