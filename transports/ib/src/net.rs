//! Finds the ports that may be used, and makes connections on them.

use std::{
    net::Ipv4Addr,
    sync::{Arc, Mutex, Weak},
};

use oxccl_sdk::{
    Connection, Error, Host, Listener, LogLevel, Net, NetDevice, NetProperties, Result, lock,
    tcp::Acceptor,
};

use crate::{
    connection::{LocalEndpoint, RdmaConnection},
    gid::GidFilter,
    handshake::{HandshakeListener, HandshakeSocket, RdmaAddress},
    hca::{HcaFilter, RailAndPlane},
    options::IbOptions,
    verbs::{Adapter, Domain, Verbs},
};

/// A resource that is open only while it is in use.
struct OnDemand<T>(Mutex<Weak<T>>);

impl<T> OnDemand<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, open: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut shared = lock(&self.0);
        let opened = shared.upgrade().map_or_else(|| open().map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&opened);
        Ok(opened)
    }
}

/// A port that was active when the network started.
struct ActivePort {
    device: String,
    number: u8,
    rail_and_plane: RailAndPlane,
    description: NetDevice,
    domain: OnDemand<Domain>,
}

struct Rdma {
    host: Host,
    verbs: Verbs,
    rails: Vec<ActivePort>,
    options: IbOptions,
    /// Where listeners wait for handshakes.
    acceptor: Acceptor,
}

pub(crate) fn start(host: &Host) -> Result<Box<dyn Net>> {
    // Warn, so that a typo in a setting does not silently send the job over TCP.
    let warn = |error: &Error| host.log(LogLevel::WARN, &format!("RDMA is not used: {error}"));
    let options = IbOptions::read(|name| host.setting(name)).inspect_err(warn)?;
    if options.disabled {
        return Err(Error::new("IB_DISABLE is set"));
    }
    let pattern = host.setting("IB_HCA");
    let filter = HcaFilter::parse(pattern.as_deref().unwrap_or_default()).inspect_err(warn)?;

    let verbs = Verbs::load()?;
    let mut names = Adapter::names(&verbs)?;
    if names.is_empty() {
        return Err(Error::new(
            "there is no RDMA device. Check `rdma link`, that its provider is installed \
             (ibverbs-providers), and in a container that /dev/infiniband is passed in",
        ));
    }
    if let Err(error) = Adapter::prepare_for_forks(&verbs) {
        let text = format!("a fork may corrupt transfers ({error}): set RDMAV_FORK_SAFE=1");
        host.log(LogLevel::WARN, &text);
    }
    // Sort by length first, so that mlx5_2 comes before mlx5_10.
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    let mut rails = Vec::new();
    let mut reasons = Vec::new();
    for found in names.iter().flat_map(|name| list_ports(host, &verbs, name, &filter, options)) {
        match found {
            Ok(rail) => rails.push(rail),
            Err(reason) => {
                host.log(LogLevel::INFO, &format!("skipping {reason}"));
                reasons.push(reason.to_string());
            }
        }
    }
    if rails.is_empty() {
        let error = Error::new(format!("no port is usable: {}", reasons.join("; ")));
        if pattern.is_some() || options.gid != GidFilter::default() || options.pkey_index > 0 {
            warn(&error);
        }
        return Err(error);
    }
    if let Some(names) = host.setting("UNSUPPORTED_RDMA_SETTINGS") {
        let text = "these settings have no effect on oxccl's RDMA, as docs/rdma.md explains";
        host.log(LogLevel::WARN, &format!("{text}: {names}"));
    }
    rails.sort_by_key(|rail| rail.rail_and_plane);
    let address = host.address().unwrap_or(Ipv4Addr::LOCALHOST.into());
    let acceptor = Acceptor::for_rank(host, address)?;
    Ok(Box::new(Rdma { host: host.clone(), verbs, rails, options, acceptor }))
}

fn at_port(device: &str, number: u8) -> impl Fn(Error) -> Error {
    move |error| Error::new(format!("{device} port {number}: {error}"))
}

/// Each port of a device, or the reason why it is unusable.
fn list_ports(
    host: &Host,
    verbs: &Verbs,
    device: &str,
    filter: &HcaFilter,
    options: IbOptions,
) -> Vec<Result<ActivePort>> {
    // Do not open an excluded adapter: one that is broken or another job's can hang or log errors.
    if filter.excludes_device(device) {
        return vec![Err(Error::new(format!("{device}: IB_HCA leaves it out")))];
    }
    let domain = match Domain::open(host, verbs, device) {
        Ok(domain) => domain,
        Err(error) => return vec![Err(Error::new(format!("{device}: {error}")))],
    };
    let adapter = &domain.adapter;
    let rail = |number| {
        let rail_and_plane = filter.select(device, number);
        let rail_and_plane = rail_and_plane.ok_or_else(|| Error::new("IB_HCA leaves it out"))?;
        host.log(LogLevel::INFO, &format!("found {}", adapter.port(number, &options)?));
        let mut description = NetDevice::new(match adapter.port_count() {
            1 => device.into(),
            _ => format!("{device}:{number}"),
        });
        description.pci_path = adapter.pci_path();
        description.speed = adapter.megabits(number);
        description.memory = domain.memory_kinds();
        Ok(ActivePort {
            device: device.into(),
            number,
            rail_and_plane,
            description,
            domain: OnDemand::new(),
        })
    };
    (1..=adapter.port_count()).map(|number| rail(number).map_err(at_port(device, number))).collect()
}

impl Rdma {
    /// Queries the port again, since it may have gone down or changed its address.
    fn end(&self, rail: usize) -> Result<LocalEndpoint> {
        let rail =
            self.rails.get(rail).ok_or_else(|| Error::new(format!("there is no rail {rail}")))?;
        let open = || {
            let domain = rail.domain.get(|| Domain::open(&self.host, &self.verbs, &rail.device))?;
            let port = domain.adapter.port(rail.number, &self.options)?;
            Ok(LocalEndpoint { domain, port, options: self.options })
        };
        open().map_err(at_port(&rail.device, rail.number))
    }
}

impl Net for Rdma {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 50, one_way: false, needs_registration: true }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(self.rails.iter().map(|rail| rail.description.clone()).collect())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        let end = self.end(device)?;
        let handshake_listener =
            HandshakeListener { listener: self.acceptor.listen()?, handshake: None };
        Ok(Box::new(RdmaListener { end, handshake_listener }))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let RdmaAddress { sockets, token, port, qps } = postcard::from_bytes(address)
            .map_err(|_| Error::new("that is not the address of an RDMA listener"))?;
        let end = self.end(device)?.with_at_most(qps);
        Ok(Box::new(RdmaConnection::new(
            end,
            &port,
            (HandshakeSocket::connect(&sockets, token)?, token),
            None,
        )?))
    }
}

struct RdmaListener {
    end: LocalEndpoint,
    handshake_listener: HandshakeListener,
}

impl Listener for RdmaListener {
    fn address(&self) -> Result<Vec<u8>> {
        let sockets = self.handshake_listener.listener.places();
        let token = self.handshake_listener.listener.token();
        let port = self.end.port.clone();
        let qps = self.end.options.qps;
        Ok(postcard::to_stdvec(&RdmaAddress { sockets, token, port, qps })?)
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let Some((handshake, hello)) = self.handshake_listener.poll_hello()? else {
            return Ok(None);
        };
        let end = self.end.clone().with_at_most(hello.queue_pairs.len());
        Ok(Some(Box::new(RdmaConnection::new(
            end,
            &hello.port.clone(),
            (handshake, self.handshake_listener.listener.token()),
            Some(hello),
        )?)))
    }
}
