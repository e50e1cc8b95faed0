//! The three ways of finding a meeting point.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    os::unix::net::UnixDatagram,
    time::Duration,
};

use oxccl_ip::PortRange;

use crate::{
    Error, JobId, JobKey, Member, Reach,
    fork::Private,
    handshake::{Failure, Key},
    net,
    point::Point,
    wire,
};

const STORE_KEY: &str = "oxccl-job-id";

/// What a launcher offers for carrying the id.
pub trait Store {
    /// Makes `value` available to every rank under `key`.
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()>;
    /// Waits for the value under `key`; fails with [`io::ErrorKind::TimedOut`] after `timeout`.
    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>>;
}

/// How the ranks find each other.
pub enum Meeting<'a> {
    /// Every rank was handed the id.
    Id(JobId),
    /// Rank 0 creates an id and publishes it; the others fetch it.
    Store {
        /// Carries the id, under one fixed key.
        store: &'a mut dyn Store,
        /// From where ranks may join.
        reach: Reach,
    },
    /// Rank 0 opens the meeting point at a known port; the others try until it answers.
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

/// Where a meeting point is said to be.
pub(crate) struct Venue {
    /// The addresses to try in order, or why there are none yet.
    pub(crate) addresses: Result<Vec<SocketAddr>, String>,
    pub(crate) reach: Reach,
    pub(crate) secret: Key,
    /// Whether it comes from an id that was made with another job key than this rank's.
    pub(crate) has_other_key: bool,
}

impl Meeting<'_> {
    /// Does rank 0's part: opens the meeting point, unless there is one.
    pub(crate) fn host(
        &mut self,
        ports: PortRange,
        timeout: Option<Duration>,
        job_key: Option<&JobKey>,
        member: &Member,
    ) -> Result<Option<Point>, Error> {
        let keeper = Some((0, member.clone()));
        match *self {
            Meeting::Id(_) => Ok(None),
            Meeting::Store { ref mut store, reach } => {
                let (id, point) = JobId::open(reach, ports, timeout, job_key, keeper)?;
                if let Err(cause) = store.publish(STORE_KEY, &id.to_bytes()) {
                    point.close(Duration::ZERO)?;
                    return Err(Error::system("publish the job id in the launcher's store")(cause));
                }
                *self = Meeting::Id(id);
                Ok(Some(point))
            }
            Meeting::Address { host, port, key, one_host } => {
                let action = format!(
                    "open the meeting point on port {port} (is another job or rank 0 using it?)"
                );
                let (listener, _) = net::listen(loopback(host, one_host), checked(port)?)
                    .map_err(Error::system(action))?;
                Point::open(listener, secret_from(key), timeout, keeper).map(Some)
            }
        }
    }

    pub(crate) fn locate(
        &mut self,
        job_key: Option<&JobKey>,
        timeout: Option<Duration>,
    ) -> Result<Venue, Error> {
        let id = match *self {
            Meeting::Id(ref id) => id.clone(),
            Meeting::Store { ref mut store, .. } => fetch(*store, timeout)?,
            Meeting::Address { host, port, key, one_host } => {
                let (port, secret) = (checked(port)?, secret_from(key));
                let (addresses, reach) = match loopback(host, one_host) {
                    Some(ip) => (Ok(vec![(ip, port).into()]), Reach::ThisHost),
                    None => (resolve(host, port), Reach::Network),
                };
                return Ok(Venue { addresses, reach, secret, has_other_key: false });
            }
        };
        Ok(Venue {
            addresses: Ok(vec![id.address]),
            reach: id.reach,
            secret: id.secret(job_key),
            has_other_key: !id.goes_with(job_key),
        })
    }

    /// Fails unless another attempt could go better.
    pub(crate) fn may_retry(&self, point: SocketAddr, failure: Failure) -> Result<(), Error> {
        match (self, failure) {
            (_, Failure::Version(theirs)) => Err(Error::Version { ours: wire::VERSION, theirs }),
            // The store may still hold an earlier job's id.
            (Meeting::Store { .. }, _) => Ok(()),
            (_, Failure::WrongKey) => Err(Error::WrongKey(point)),
            (Meeting::Id(_), failure) if failure.is_refusal() => Err(Error::Closed(point)),
            (_, Failure::Foreign) => Err(Error::Foreign(point)),
            (_, Failure::Io(_)) => Ok(()),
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
        0 => Err(Error::Invalid("the meeting point's port is 0; choose a free port".into())),
        _ => Ok(port),
    }
}

pub(crate) fn secret_from(key: &str) -> Key {
    blake3::derive_key("oxccl membership: secret from a job key", key.as_bytes())
}

fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

/// The loopback address to meet at, if the job is known to be on one host.
fn loopback(host: &str, one_host: bool) -> Option<IpAddr> {
    let literal = unbracketed(host).parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    let implied = one_host || host.eq_ignore_ascii_case("localhost");
    literal.filter(IpAddr::is_loopback).or(implied.then_some(Ipv4Addr::LOCALHOST.into()))
}

/// IPv4 comes first, so a rank that arrives over IPv6 is known to have nothing else.
pub(crate) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, String> {
    let found = (unbracketed(host), port).to_socket_addrs();
    let unresolved = |error| {
        // A resolver that could open no file may say only that the name is unknown.
        drop(Private::new(UnixDatagram::unbound));
        format!("{host}: {error}")
    };
    let mut addresses = Vec::from_iter(found.map_err(unresolved)?);
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}
