//! The rendezvous server's table of join requests, and the checks that they form one job. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use oxccl_ip::MAX_ADDRESSES;
use serde::{Deserialize, Serialize};

use crate::handshake::{Key, Token};
use crate::rank_table::{JoinResult, MAX_RANKS, RankTable};
use crate::{Error, RankInfo};

/// What a client sends to the server: its join request, or an error that cancels start-up.
pub(crate) type ServerRequest = Result<JoinRequest, Error>;

/// The rank whose process runs the server, if that is known.
pub(crate) type ServerOwner = Option<(u32, RankInfo)>;

/// The answer to a join request: that the rank has registered, or why it never can.
pub(crate) type ServerReply = Result<ServerOwner, Error>;

/// What a rank tells the rendezvous server.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) info: RankInfo,
    /// The rank's IPv6 address, if it has an IPv6 route to the server.
    pub(crate) ipv6: Option<IpAddr>,
    pub(crate) port: u16,
    pub(crate) token: Token,
    pub(crate) process: u32,
    pub(crate) agreed: BTreeMap<String, String>,
    pub(crate) time_left: Duration,
    pub(crate) peer_timeout: Option<Duration>,
}

impl JoinRequest {
    pub(crate) fn is_valid(&self) -> bool {
        self.rank < self.size
            && self.size <= MAX_RANKS
            && self.info.other_addresses.len() <= MAX_ADDRESSES
    }

    pub(crate) fn listen_address(&self) -> SocketAddr {
        (self.info.address, self.port).into()
    }
}

#[derive(Default)]
pub(crate) struct JoinTable {
    /// Keyed by token too, so that a duplicate rank is kept and a retried request is not.
    joiners: BTreeMap<(u32, Token), JoinRequest>,
    largest_size: u32,
    pub(crate) longest_round_trip: Duration,
    /// Where ranks reached the rendezvous server, loopback aside.
    reached: BTreeSet<IpAddr>,
    /// Where ranks on other hosts reached it, or else ranks on its own host, and whether they were
    /// on other hosts.
    public: Option<(bool, IpAddr)>,
    /// An error that makes it useless to wait for the remaining ranks.
    fault: Option<Error>,
}

impl JoinTable {
    /// Records a join request that arrived at the local address `reached`.
    pub(crate) fn add(&mut self, joiner: JoinRequest, reached: IpAddr) {
        if !reached.is_loopback() {
            // IPv6 sorts last, and a rank comes that way only if it lacks IPv4.
            self.public = self.public.max(Some((joiner.info.address != reached, reached)));
            self.reached.insert(reached);
        }
        self.largest_size = self.largest_size.max(joiner.size);
        self.fault = self.fault.take().or_else(|| self.conflict_with(&joiner));
        self.joiners.insert((joiner.rank, joiner.token), joiner);
    }

    /// Makes `error` the result, unless there is an error already.
    pub(crate) fn fail(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    /// The ranks that have not registered, in order.
    pub(crate) fn missing(&self) -> Vec<u32> {
        let present: BTreeSet<u32> = self.joiners().map(|joiner| joiner.rank).collect();
        (0..self.largest_size).filter(|rank| !present.contains(rank)).collect()
    }

    pub(crate) fn joiners(&self) -> impl Iterator<Item = &JoinRequest> {
        self.joiners.values()
    }

    pub(crate) fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub(crate) fn is_full(&self) -> bool {
        // A rank that has reported its own failure may never register.
        let failed = self.fault.as_ref().and_then(Error::rank);
        let is_excused = failed.is_some_and(|rank| self.with_rank(rank).next().is_none());
        !self.joiners.is_empty()
            && self.joiners.len() + usize::from(is_excused) >= self.largest_size as usize
    }

    /// `likely_cause` goes into the error if ranks are missing.
    pub(crate) fn result(&self, nonce: Key, rejected: u32, likely_cause: &str) -> JoinResult {
        if let Some(fault) = self.fault.clone().or_else(|| self.differing_setting()) {
            return Err(fault);
        }
        if !self.is_full() {
            return Err(Error::Absent {
                missing: self.missing(),
                size: self.largest_size,
                rejected,
                likely_cause: likely_cause.into(),
            });
        }
        Ok(RankTable {
            nonce,
            peer_timeout: self.joiners().filter_map(|joiner| joiner.peer_timeout).min(),
            longest_round_trip: self.longest_round_trip,
            ranks: self.joiners().map(|joiner| self.advertise(joiner)).collect(),
            listeners: self.joiners().map(|joiner| (joiner.port, joiner.token)).collect(),
            known_addresses: Default::default(),
        })
    }

    fn with_rank(&self, rank: u32) -> impl Iterator<Item = &JoinRequest> {
        self.joiners.range((rank, [0; 16])..=(rank, [255; 16])).map(|(_, joiner)| joiner)
    }

    /// The rank's information, with the address first that the other ranks are most likely to reach.
    fn advertise(&self, joiner: &JoinRequest) -> RankInfo {
        let mut info = joiner.info.clone();
        let Some((_, public)) = self.public else {
            // Every rank came over loopback.
            return RankInfo { other_addresses: Vec::new(), ..info };
        };
        // The address from which a rank reached a server on its own host shows nothing.
        if info.address.is_loopback() || self.reached.contains(&info.address) {
            info.address = public;
        } else if public.is_ipv6() {
            info.address = joiner.ipv6.unwrap_or(info.address);
        }
        info.other_addresses.retain(|other| *other != info.address);
        info
    }

    fn conflict_with(&self, joiner: &JoinRequest) -> Option<Error> {
        let first = self.joiners().next()?;
        if first.size != joiner.size {
            let mut pair = [first, joiner];
            pair.sort_by_key(|joiner| joiner.rank);
            return Some(disagreement("the world size", pair, |joiner| joiner.size.to_string()));
        }
        let duplicate = self.with_rank(joiner.rank).find(|other| other.token != joiner.token)?;
        let hosts = [duplicate, joiner].map(|joiner| joiner.info.host_name.clone());
        Some(Error::DuplicateRank { rank: joiner.rank, hosts })
    }

    fn differing_setting(&self) -> Option<Error> {
        let first = self.joiners().next()?;
        let other = self.joiners().find(|joiner| joiner.agreed != first.agreed)?;
        let mut names = first.agreed.keys().chain(other.agreed.keys());
        let name = names.find(|name| first.agreed.get(*name) != other.agreed.get(*name))?;
        Some(disagreement(name, [first, other], |joiner| {
            joiner.agreed.get(name).map_or("no value".into(), |value| format!("\"{value}\""))
        }))
    }
}

fn disagreement(
    setting: &str,
    pair: [&JoinRequest; 2],
    value: impl Fn(&JoinRequest) -> String,
) -> Error {
    Error::Disagreement {
        setting: setting.into(),
        ranks: pair.map(|joiner| joiner.rank),
        hosts: pair.map(|joiner| joiner.info.host_name.clone()).into(),
        values: pair.map(value).into(),
    }
}
