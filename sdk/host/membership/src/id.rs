//! The 128 bytes that lead a rank to its job.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use oxccl_ports::PortRange;

use crate::handshake::{self, Key};
use crate::point::{self, Keeper, Point};
use crate::{Error, background, net, wire};

/// From where ranks may join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// All ranks are on this host, and every listener is on loopback only.
    ThisHost,
    /// Ranks may be on other hosts.
    Network,
    /// As `Network`, where they reach this host at the given address.
    At(IpAddr),
}

/// The address of a meeting point, and the secret that admits a rank to it.
#[derive(Clone)]
pub struct JobId {
    pub(crate) address: SocketAddr,
    pub(crate) reach: Reach,
    pub(crate) secret: Key,
}

impl JobId {
    /// Opens a meeting point in this process, which need not hold a rank, and returns its id with
    /// a fresh secret. It closes once the job has met or failed to, or after `timeout`.
    pub fn create(
        reach: Reach,
        ports: PortRange,
        timeout: Option<Duration>,
    ) -> Result<JobId, Error> {
        Ok(JobId::open(reach, ports, timeout, None)?.0)
    }

    pub(crate) fn open(
        reach: Reach,
        ports: PortRange,
        timeout: Option<Duration>,
        keeper: Keeper,
    ) -> Result<(JobId, Point), Error> {
        let ip = match reach {
            Reach::ThisHost => IpAddr::from(Ipv4Addr::LOCALHOST),
            Reach::Network => net::public_address()?,
            Reach::At(ip) => ip,
        };
        let (listener, port) =
            net::listen_in((reach == Reach::ThisHost).then_some(ip), ports, None)?;
        let secret = handshake::random().map_err(Error::system("draw a secret"))?;
        let point = Point::open(listener, secret, timeout, keeper)?;
        Ok((JobId { address: (ip, port).into(), reach, secret }, point))
    }

    /// Closes the meeting point, which tells `why` to the ranks that wait there.
    pub fn call_off(&self, why: &str) {
        let error = Error::CalledOff(why.into());
        background::run(point::call_off(self.address, self.secret, error)).ok();
    }

    /// The id as it is carried to the other ranks. These bytes hold the secret.
    pub fn to_bytes(&self) -> [u8; 128] {
        let mut bytes = [0; 128];
        let fields = wire::encode(&(self.address, self.reach != Reach::ThisHost, self.secret));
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
        let (address, network, secret) =
            wire::take(&mut &bytes[8..]).ok().flatten().ok_or_else(invalid)?;
        let reach = if network { Reach::Network } else { Reach::ThisHost };
        let id = JobId { address, reach, secret };
        if network || id.address.ip().is_loopback() { Ok(id) } else { Err(invalid()) }
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("JobId");
        fields.field("address", &self.address).field("reach", &self.reach).finish_non_exhaustive()
    }
}
