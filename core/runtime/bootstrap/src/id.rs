//! The 128-byte job id, which corresponds to NCCL's unique id.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use crate::{
    Error, background,
    endpoint::Endpoint,
    handshake::{self, Key},
    join_table::ServerOwner,
    net::{self, ListenOptions},
    server::{self, RendezvousServer, ServerOptions},
    wire,
};

type KeyCheck = [u8; 8];

/// The bytes that an id has for its list of addresses, after the preamble and the other fields.
const ADDRESS_BYTES: usize = 128 - 8 - (3 + 1 + size_of::<Key>() + size_of::<KeyCheck>());

/// The hosts from which ranks may join, which decides the addresses that listeners bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// All ranks are on this host, and every listener is on loopback only.
    ThisHost,
    /// Ranks may be on other hosts.
    Network,
    /// As `Network`, and the other hosts try the given address of this host first.
    At(IpAddr),
}

/// The user's job key, which is mixed into the secret of every id that is made or used with it.
#[derive(Clone)]
pub struct JobKey(Key);

impl JobKey {
    /// The key that the user wrote as `text`.
    pub fn new(text: &str) -> JobKey {
        JobKey(blake3::derive_key("oxccl membership: job key", text.as_bytes()))
    }

    pub(crate) fn derive(&self, context: &str, material: &[u8]) -> Key {
        blake3::derive_key(context, &[&self.0, material].concat())
    }
}

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobKey").finish_non_exhaustive()
    }
}

/// The addresses of a rendezvous server, and the seed of the job's secret.
#[derive(Clone)]
pub struct JobId {
    /// Best first. There is at least one.
    ips: Vec<IpAddr>,
    port: u16,
    pub(crate) reach: Reach,
    /// Random bytes. With no job key, they are the secret.
    seed: Key,
    /// Distinguishes a rank whose key is wrong from a rank that holds an earlier job's id.
    key_check: KeyCheck,
}

impl JobId {
    /// Starts a rendezvous server in this process, which need not hold a rank, and returns its id
    /// with a fresh secret. The server closes when start-up has succeeded or failed, or
    /// `timeout` after the first rank arrived.
    pub fn create(
        reach: Reach,
        listen: ListenOptions,
        timeout: Option<Duration>,
        key: Option<&JobKey>,
    ) -> Result<JobId, Error> {
        Ok(JobId::open(reach, &listen, timeout, key, None)?.0)
    }

    pub(crate) fn open(
        reach: Reach,
        listen: &ListenOptions,
        timeout: Option<Duration>,
        key: Option<&JobKey>,
        owner: ServerOwner,
    ) -> Result<(JobId, RendezvousServer), Error> {
        oxccl_os::reserve_descriptors(1);
        let ips = addresses_within(reach, listen);
        let only_ip = (reach == Reach::ThisHost).then_some(ips[0]);
        let (listener, port) = net::listen_in(only_ip, listen.ports, None)?;
        let seed = handshake::random().map_err(Error::system("generate a secret"))?;
        let mut id = JobId { ips, port, reach, seed, key_check: [0; _] };
        id.key_check = id.check_of(key);
        let options =
            ServerOptions { secret: id.secret(key), timeout, owner, unserved: Vec::new() };
        Ok((id, RendezvousServer::open(listener, options)?))
    }

    /// Where the server listens, best first.
    pub(crate) fn addresses(&self) -> Vec<SocketAddr> {
        self.ips.iter().map(|&ip| (ip, self.port).into()).collect()
    }

    /// The secret for a holder of `key`. The addresses are mixed in too, so that an attacker who can
    /// change an id in transit cannot route the ranks through a relay.
    pub(crate) fn secret(&self, key: Option<&JobKey>) -> Key {
        let material = wire::body(&(self.seed, &self.ips, self.port));
        key.map_or(self.seed, |key| key.derive("oxccl membership: secret of an id", &material))
    }

    fn check_of(&self, key: Option<&JobKey>) -> KeyCheck {
        let hash = blake3::derive_key("oxccl membership: key check", &self.secret(key));
        std::array::from_fn(|index| hash[index])
    }

    /// Whether the id was made with `key`.
    pub(crate) fn matches_key(&self, key: Option<&JobKey>) -> bool {
        self.key_check == self.check_of(key)
    }

    /// Closes the rendezvous server, which gives `why` to the ranks that are waiting.
    pub fn cancel(&self, key: Option<&JobKey>, why: &str) {
        let error = Error::Cancelled(why.into());
        background::run(server::cancel(
            Endpoint::of_server(&self.secret(key), &self.addresses()),
            error,
        ))
        .ok();
    }

    /// The id as bytes for the other ranks. With no job key, these bytes contain the secret.
    pub fn to_bytes(&self) -> [u8; 128] {
        let mut bytes = [0; 128];
        let network = self.reach != Reach::ThisHost;
        let fields = wire::body(&(&self.ips, self.port, network, self.seed, self.key_check));
        bytes[..8].copy_from_slice(&handshake::preamble());
        bytes[8..8 + fields.len()].copy_from_slice(&fields);
        bytes
    }

    /// Reads what [`JobId::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<JobId, Error> {
        let invalid = || {
            let advice = "pass all 128 bytes, unchanged, from the process that created it";
            Error::Invalid(format!("this is not an oxccl job id; {advice}"))
        };
        match handshake::version_in(bytes).ok_or_else(invalid)? {
            wire::VERSION => {}
            theirs => return Err(Error::Version { ours: wire::VERSION, theirs }),
        }
        let (ips, port, network, seed, key_check): (Vec<IpAddr>, _, _, _, _) =
            wire::decode(&bytes[8..]).map_err(|_| invalid())?;
        let is_valid = !ips.is_empty() && (network || ips.iter().all(IpAddr::is_loopback));
        let reach = if network { Reach::Network } else { Reach::ThisHost };
        is_valid.then_some(JobId { ips, port, reach, seed, key_check }).ok_or_else(invalid)
    }
}

/// The addresses for an id, best first: as many as fit, and at least one.
fn addresses_within(reach: Reach, listen: &ListenOptions) -> Vec<IpAddr> {
    let (first, others) = match reach {
        Reach::ThisHost => (None, Vec::new()),
        Reach::At(ip) if ip.is_loopback() => (Some(ip), Vec::new()),
        Reach::At(ip) => (Some(ip), listen.addresses()),
        Reach::Network => (None, listen.addresses()),
    };
    let mut ips = Vec::from_iter(first);
    for ip in others.into_iter().filter(|ip| Some(*ip) != first) {
        ips.push(ip);
        if wire::body(&ips).len() > ADDRESS_BYTES {
            ips.pop();
        }
    }
    if ips.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { ips }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("JobId");
        fields
            .field("addresses", &self.addresses())
            .field("reach", &self.reach)
            .finish_non_exhaustive()
    }
}
