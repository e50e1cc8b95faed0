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
    connection::{End, Reliable},
    handshake::{Answerer, Call, Invitation},
    hca::{Cabling, Filter},
    options::Options,
    verbs::{Adapter, Domain},
};

/// Something that is open only while it is in use.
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
struct Rail {
    device: String,
    number: u8,
    cabling: Cabling,
    description: NetDevice,
    domain: OnDemand<Domain>,
}

struct Rdma {
    rails: Vec<Rail>,
    options: Options,
    /// Where listeners wait for handshakes.
    acceptor: Acceptor,
}

pub(crate) fn start(host: &Host) -> Result<Box<dyn Net>> {
    // A job that falls back to TCP over a slip in a setting should hear of it.
    let warn = |error: &Error| host.log(LogLevel::WARN, &format!("RDMA is not used: {error}"));
    let options = Options::read(|name| host.setting(name)).inspect_err(warn)?;
    if options.disabled {
        return Err(Error::new("IB_DISABLE is set"));
    }
    let pattern = host.setting("IB_HCA");
    let filter = Filter::parse(pattern.as_deref().unwrap_or_default()).inspect_err(warn)?;

    let mut names = Adapter::names()?;
    if names.is_empty() {
        return Err(Error::new(
            "there is no RDMA device. Check `rdma link`, that its provider is installed \
             (ibverbs-providers), and in a container that /dev/infiniband is passed in",
        ));
    }
    if let Err(error) = Adapter::prepare_for_forks() {
        let text = format!("a fork may corrupt transfers ({error}): set RDMAV_FORK_SAFE=1");
        host.log(LogLevel::WARN, &text);
    }
    // The length comes first so that mlx5_2 is before mlx5_10.
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    let (mut rails, mut excuses) = (Vec::new(), Vec::new());
    for found in names.iter().flat_map(|name| survey(host, name, &filter, options)) {
        match found {
            Ok(rail) => rails.push(rail),
            Err(excuse) => {
                host.log(LogLevel::INFO, &format!("passing over {excuse}"));
                excuses.push(excuse.to_string());
            }
        }
    }
    if rails.is_empty() {
        let error = Error::new(format!("no port can serve: {}", excuses.join("; ")));
        if pattern.is_some() || options.gid_index.is_some() {
            warn(&error);
        }
        return Err(error);
    }
    rails.sort_by_key(|rail| rail.cabling);
    let address = host.address().unwrap_or(Ipv4Addr::LOCALHOST.into());
    Ok(Box::new(Rdma { rails, options, acceptor: Acceptor::new(vec![address], host.ports()) }))
}

fn at_port(device: &str, number: u8) -> impl Fn(Error) -> Error {
    move |error| Error::new(format!("{device} port {number}: {error}"))
}

/// Each port of a device, or why it cannot serve.
fn survey(host: &Host, device: &str, filter: &Filter, options: Options) -> Vec<Result<Rail>> {
    // Opening an adapter that is broken, or another job's, can hang or fail noisily.
    if filter.shuns(device) {
        return vec![Err(Error::new(format!("{device}: IB_HCA leaves it out")))];
    }
    let domain = match Domain::open(device) {
        Ok(domain) => domain,
        Err(error) => return vec![Err(Error::new(format!("{device}: {error}")))],
    };
    let adapter = &domain.adapter;
    let rail = |number| {
        let cabling = filter.admits(device, number);
        let cabling = cabling.ok_or_else(|| Error::new("IB_HCA leaves it out"))?;
        host.log(LogLevel::INFO, &format!("found {}", adapter.port(number, options.gid_index)?));
        let mut description = NetDevice::new(match adapter.port_count() {
            1 => device.into(),
            _ => format!("{device}:{number}"),
        });
        description.pci_path = adapter.pci_path();
        description.speed = adapter.megabits(number);
        description.memory = domain.memory_kinds();
        Ok(Rail { device: device.into(), number, cabling, description, domain: OnDemand::new() })
    };
    (1..=adapter.port_count()).map(|number| rail(number).map_err(at_port(device, number))).collect()
}

impl Rdma {
    /// Looks at the port afresh, since it may have gone down, or come up with another address.
    fn end(&self, rail: usize) -> Result<End> {
        let rail =
            self.rails.get(rail).ok_or_else(|| Error::new(format!("there is no rail {rail}")))?;
        let open = || {
            let domain = rail.domain.get(|| Domain::open(&rail.device))?;
            let port = domain.adapter.port(rail.number, self.options.gid_index)?;
            Ok(End { domain, port, options: self.options })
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
        let answerer = Answerer { listener: self.acceptor.listen()?, call: None };
        Ok(Box::new(RdmaListener { end, answerer }))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let Invitation { socket, token, port, lanes } = postcard::from_bytes(address)
            .map_err(|_| Error::new("that is not the address of an RDMA listener"))?;
        let end = self.end(device)?.with_at_most(lanes);
        Ok(Box::new(Reliable::new(end, &port, (Call::dial(socket, token)?, token), None)?))
    }
}

struct RdmaListener {
    end: End,
    answerer: Answerer,
}

impl Listener for RdmaListener {
    fn address(&self) -> Result<Vec<u8>> {
        let (socket, token) = (self.answerer.listener.places()[0], self.answerer.listener.token());
        let (port, lanes) = (self.end.port.clone(), self.end.options.lanes);
        Ok(postcard::to_stdvec(&Invitation { socket, token, port, lanes })?)
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let Some((call, hello)) = self.answerer.caller()? else { return Ok(None) };
        let (end, heard) = (self.end.clone(), &hello.queue_pairs[..]);
        let end = end.with_at_most(heard.len());
        Ok(Some(Box::new(Reliable::new(
            end,
            &hello.port,
            (call, self.answerer.listener.token()),
            Some(heard),
        )?)))
    }
}
