//! The meeting point's book: who has checked in, and whether they make a job. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::handshake::{Key, Token};
use crate::roster::{MAX_RANKS, Roster, Verdict};
use crate::{Error, Member};

/// What a caller brings to the meeting point: its check-in, or why the job cannot meet.
pub(crate) type Business = Result<CheckIn, Error>;

/// What a rank tells the meeting point.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CheckIn {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) member: Member,
    /// Its IPv6 address, if it has a route to the meeting point in that family.
    pub(crate) ipv6: Option<IpAddr>,
    pub(crate) port: u16,
    pub(crate) token: Token,
    pub(crate) process: u32,
    pub(crate) agreed: BTreeMap<String, String>,
    pub(crate) time_left: Duration,
    pub(crate) peer_timeout: Option<Duration>,
}

impl CheckIn {
    pub(crate) fn is_sound(&self) -> bool {
        self.rank < self.size && self.size <= MAX_RANKS
    }

    pub(crate) fn door(&self) -> SocketAddr {
        (self.member.address, self.port).into()
    }
}

#[derive(Default)]
pub(crate) struct Register {
    /// Keyed by token too, so that a duplicate is kept and a repeated check-in is not.
    guests: BTreeMap<(u32, Token), CheckIn>,
    largest_size: u32,
    /// Where ranks on other hosts reached the meeting point.
    public: Option<IpAddr>,
    /// A fault after which there is no use in waiting for all ranks.
    clash: Option<Error>,
}

impl Register {
    /// Records a check-in that arrived at the local address `reached`.
    pub(crate) fn add(&mut self, guest: CheckIn, reached: IpAddr) {
        if !reached.is_loopback() {
            // IPv6 sorts last, and a rank comes that way only if it lacks IPv4.
            self.public = self.public.max(Some(reached));
        }
        self.largest_size = self.largest_size.max(guest.size);
        self.clash = self.clash.take().or_else(|| self.clash_with(&guest));
        self.guests.insert((guest.rank, guest.token), guest);
    }

    /// Makes `error` the verdict, unless there is a fault already.
    pub(crate) fn object(&mut self, error: Error) {
        self.clash.get_or_insert(error);
    }

    /// The ranks that have not checked in, in order.
    pub(crate) fn missing(&self) -> Vec<u32> {
        let present: BTreeSet<u32> = self.guests().map(|guest| guest.rank).collect();
        (0..self.largest_size).filter(|rank| !present.contains(rank)).collect()
    }

    pub(crate) fn guests(&self) -> impl Iterator<Item = &CheckIn> {
        self.guests.values()
    }

    pub(crate) fn has_clash(&self) -> bool {
        self.clash.is_some()
    }

    pub(crate) fn is_full(&self) -> bool {
        // A rank that has reported its own failure may never check in.
        let failed = self.clash.as_ref().and_then(Error::rank);
        let is_excused = failed.is_some_and(|rank| self.with_rank(rank).next().is_none());
        !self.guests.is_empty()
            && self.guests.len() + usize::from(is_excused) >= self.largest_size as usize
    }

    pub(crate) fn verdict(&self, nonce: Key, turned_away: u32) -> Verdict {
        if let Some(fault) = self.clash.clone().or_else(|| self.differing_setting()) {
            return Err(fault);
        }
        if !self.is_full() {
            return Err(Error::Absent {
                missing: self.missing(),
                size: self.largest_size,
                turned_away,
            });
        }
        Ok(Roster {
            nonce,
            peer_timeout: self.guests().filter_map(|guest| guest.peer_timeout).min(),
            members: self.guests().map(|guest| self.advertise(guest)).collect(),
            doors: self.guests().map(|guest| (guest.port, guest.token)).collect(),
        })
    }

    fn with_rank(&self, rank: u32) -> impl Iterator<Item = &CheckIn> {
        self.guests.range((rank, [0; 16])..=(rank, [255; 16])).map(|(_, guest)| guest)
    }

    fn advertise(&self, guest: &CheckIn) -> Member {
        let address = match (self.public, guest.ipv6) {
            (Some(public), _) if guest.member.address.is_loopback() => public,
            (Some(IpAddr::V6(_)), Some(ipv6)) => ipv6,
            _ => guest.member.address,
        };
        Member { address, ..guest.member.clone() }
    }

    fn clash_with(&self, guest: &CheckIn) -> Option<Error> {
        let first = self.guests().next()?;
        if first.size != guest.size {
            let mut pair = [first, guest];
            pair.sort_by_key(|guest| guest.rank);
            return Some(disagreement("the world size", pair, |guest| guest.size.to_string()));
        }
        let twin = self.with_rank(guest.rank).find(|other| other.token != guest.token)?;
        let hosts = [twin, guest].map(|guest| guest.member.host_name.clone());
        Some(Error::DuplicateRank { rank: guest.rank, hosts })
    }

    fn differing_setting(&self) -> Option<Error> {
        let first = self.guests().next()?;
        let other = self.guests().find(|guest| guest.agreed != first.agreed)?;
        let mut names = first.agreed.keys().chain(other.agreed.keys());
        let name = names.find(|name| first.agreed.get(*name) != other.agreed.get(*name))?;
        Some(disagreement(name, [first, other], |guest| {
            guest.agreed.get(name).map_or("no value".into(), |value| format!("\"{value}\""))
        }))
    }
}

fn disagreement(setting: &str, pair: [&CheckIn; 2], value: impl Fn(&CheckIn) -> String) -> Error {
    Error::Disagreement {
        setting: setting.into(),
        ranks: pair.map(|guest| guest.rank),
        hosts: pair.map(|guest| guest.member.host_name.clone()).into(),
        values: pair.map(value).into(),
    }
}
