//! The three ways of finding a rendezvous server.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    os::unix::net::UnixDatagram,
    time::Duration,
};

use crate::{
    Error, JobId, JobKey, RankInfo, Reach,
    fork::CloseOnFork,
    handshake::{HandshakeError, Key},
    net::{self, ListenOptions},
    server::{RendezvousServer, ServerOptions},
    wire,
};

const STORE_KEY: &str = "oxccl-job-id";

/// A launcher's key-value store, which carries the job id from rank 0 to the other ranks.
pub trait Store {
    /// Makes `value` available to every rank under `key`.
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()>;
    /// Waits for the value under `key`; fails with [`io::ErrorKind::TimedOut`] after `timeout`.
    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>>;
    /// Whether `fetch` may return an earlier job's value until rank 0 has published. If not, a rank
    /// that cannot reach the fetched id's server fails without waiting for another id.
    fn may_be_stale(&self) -> bool {
        true
    }
}

/// How the ranks find each other.
pub enum Rendezvous<'a> {
    /// Every rank was handed the id.
    Id(JobId),
    /// Rank 0 creates an id and publishes it; the others fetch it.
    Store {
        /// The store, which holds the id under one fixed key.
        store: &'a mut dyn Store,
        /// The hosts from which ranks may join.
        reach: Reach,
    },
    /// Rank 0 starts the rendezvous server at a known port; the others retry until it answers.
    Address {
        /// Rank 0's host: a name, or an address with or without brackets. A loopback address or
        /// `localhost` implies `one_host`.
        host: &'a str,
        /// The port, which a launcher may hold bound with `SO_REUSEADDR`.
        port: u16,
        /// Any text; the secret is derived from it.
        key: &'a str,
        /// All ranks are on this host, so every listener is on loopback only.
        one_host: bool,
    },
}

/// Where a rendezvous server is said to be.
pub(crate) struct ServerLocation {
    /// The addresses to try in order, or why there are none yet.
    pub(crate) addresses: Result<Vec<SocketAddr>, String>,
    pub(crate) reach: Reach,
    pub(crate) secret: Key,
    /// Whether the id was made with a different job key from this rank's.
    pub(crate) has_other_key: bool,
}

impl Rendezvous<'_> {
    /// Starts the rendezvous server on rank 0, unless the id's creator already runs it.
    pub(crate) fn start_server(
        &mut self,
        listen: &ListenOptions,
        timeout: Option<Duration>,
        job_key: Option<&JobKey>,
        info: &RankInfo,
    ) -> Result<Option<RendezvousServer>, Error> {
        let owner = Some((0, info.clone()));
        match *self {
            Rendezvous::Id(_) => Ok(None),
            Rendezvous::Store { ref mut store, reach } => {
                let (id, server) = JobId::open(reach, listen, timeout, job_key, owner)?;
                if let Err(cause) = store.publish(STORE_KEY, &id.to_bytes()) {
                    server.close(Duration::ZERO)?;
                    return Err(Error::system("publish the job id in the launcher's store")(cause));
                }
                *self = Rendezvous::Id(id);
                Ok(Some(server))
            }
            Rendezvous::Address { host, port, key, one_host } => {
                let action = format!(
                    "open the rendezvous server on port {port} (is another job or rank 0 using it?)"
                );
                let only_ip = loopback(host, one_host);
                let (listener, _) =
                    net::listen(only_ip, checked(port)?).map_err(Error::system(action))?;
                // Only the address says that the job is on one host, and the address may be wrong.
                let unserved =
                    if only_ip.is_some() && !one_host { listen.addresses() } else { Vec::new() };
                let options = ServerOptions { secret: secret_from(key), timeout, owner, unserved };
                RendezvousServer::open(listener, options).map(Some)
            }
        }
    }

    pub(crate) fn locate(
        &mut self,
        job_key: Option<&JobKey>,
        timeout: Option<Duration>,
    ) -> Result<ServerLocation, Error> {
        let id = match *self {
            Rendezvous::Id(ref id) => id.clone(),
            Rendezvous::Store { ref mut store, .. } => {
                let id = fetch(*store, timeout)?;
                if !store.may_be_stale() {
                    *self = Rendezvous::Id(id.clone());
                }
                id
            }
            Rendezvous::Address { host, port, key, one_host } => {
                let port = checked(port)?;
                let secret = secret_from(key);
                let (addresses, reach) = match loopback(host, one_host) {
                    Some(ip) => (Ok(vec![(ip, port).into()]), Reach::ThisHost),
                    None => (resolve(host, port), Reach::Network),
                };
                return Ok(ServerLocation { addresses, reach, secret, has_other_key: false });
            }
        };
        Ok(ServerLocation {
            addresses: Ok(id.addresses()),
            reach: id.reach,
            secret: id.secret(job_key),
            has_other_key: !id.matches_key(job_key),
        })
    }

    /// Fails unless a retry could succeed.
    pub(crate) fn may_retry(
        &self,
        server: SocketAddr,
        failure: HandshakeError,
    ) -> Result<(), Error> {
        match (self, failure) {
            (_, HandshakeError::Version(theirs)) => {
                Err(Error::Version { ours: wire::VERSION, theirs })
            }
            // The store may still hold an earlier job's id.
            (Rendezvous::Store { .. }, _) => Ok(()),
            (_, HandshakeError::WrongKey) => Err(Error::WrongKey(server)),
            (Rendezvous::Id(_), failure) if failure.is_refusal() => Err(Error::Closed(server)),
            (_, HandshakeError::Foreign) => Err(Error::Foreign(server)),
            _ => Ok(()),
        }
    }
}

fn fetch(store: &mut dyn Store, timeout: Option<Duration>) -> Result<JobId, Error> {
    let bytes = store.fetch(STORE_KEY, timeout).map_err(|cause| match cause.kind() {
        io::ErrorKind::TimedOut => {
            Error::Timeout("rank 0 never published the job id; check that it was started".into())
        }
        _ => Error::system("fetch the job id from the launcher's store")(cause),
    })?;
    JobId::from_bytes(bytes.as_slice().try_into().map_err(|_| {
        Error::Invalid(format!("the store holds {} bytes under {STORE_KEY}, not 128", bytes.len()))
    })?)
}

fn checked(port: u16) -> Result<u16, Error> {
    match port {
        0 => Err(Error::Invalid("the rendezvous server's port is 0; choose a free port".into())),
        _ => Ok(port),
    }
}

pub(crate) fn secret_from(key: &str) -> Key {
    blake3::derive_key("oxccl membership: secret from a job key", key.as_bytes())
}

fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|start_server| start_server.strip_suffix(']')).unwrap_or(host)
}

/// The server's loopback address, if the job is known to be on one host.
fn loopback(host: &str, one_host: bool) -> Option<IpAddr> {
    let literal = unbracketed(host).parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    let implied = one_host || host.eq_ignore_ascii_case("localhost");
    literal.filter(IpAddr::is_loopback).or(implied.then_some(Ipv4Addr::LOCALHOST.into()))
}

/// IPv4 comes first, so a rank that arrives over IPv6 is known to have no IPv4 route.
pub(crate) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, String> {
    let found = (unbracketed(host), port).to_socket_addrs();
    let unresolved = |error| {
        // A resolver that could open no file may say only that the name is unknown.
        drop(CloseOnFork::new(UnixDatagram::unbound));
        format!("{host}: {error}")
    };
    let mut addresses = Vec::from_iter(found.map_err(unresolved)?);
    // A host's own name may resolve to a link-local address, which means nothing to its peers.
    addresses.retain(|it| !matches!(it.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    if addresses.is_empty() {
        return Err(format!("{host} has no address, other than link-local ones"));
    }
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}
