//! Why a job did not start.

use std::{fmt::Display, io, net::SocketAddr};

use oxccl_os::Limit;
use serde::{Deserialize, Serialize};

use crate::Gone;

/// Why a job did not start. The rendezvous server sends its errors to every rank that registered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is out of range or malformed.
    #[error("{0}")]
    Invalid(String),
    /// The operating system or the launcher's store refused something.
    #[error("could not {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// The error that resulted.
        cause: String,
    },
    /// A process has no file descriptor left.
    #[error("{} ran out of file descriptors: {limit}", who(rank.as_ref()))]
    OutOfDescriptors {
        /// The process's rank and host, if it is known to hold a rank.
        rank: Option<(u32, String)>,
        /// The limit that the process has reached.
        limit: String,
    },
    /// The rendezvous server holds another secret.
    #[error(
        "the rendezvous server at {0} has a different job key; give every rank, and whoever creates \
         the id, the same OXCCL_JOB_KEY, and check that no other job uses that port"
    )]
    WrongKey(SocketAddr),
    /// Another program listens where the rendezvous server should be.
    #[error("the program at {0} is not an oxccl rendezvous server; choose a port that is free")]
    Foreign(SocketAddr),
    /// The id or the rendezvous server comes from an incompatible release.
    #[error(
        "this rank speaks protocol version {ours} but the rendezvous server speaks version {theirs}; \
         use the same release of oxccl on every rank"
    )]
    Version {
        /// This process's version.
        ours: u16,
        /// The rendezvous server's version.
        theirs: u16,
    },
    /// The rendezvous server is no longer there.
    #[error(
        "the rendezvous server at {0} has closed: the process that opened it has ended or given \
         up, or the job has started already (an id can be used once)"
    )]
    Closed(SocketAddr),
    /// A rank left or died while the job was starting.
    #[error("rank {rank} on {host} {gone_reason}. Check its stderr for the cause")]
    Lost {
        /// The rank.
        rank: u32,
        /// The rank's host.
        host: String,
        /// Whether the rank left or died, and how that is known.
        gone_reason: String,
    },
    /// A holder of the id cancelled the rendezvous.
    #[error("start-up was cancelled: {0}")]
    Cancelled(String),
    /// Two ranks have the same number.
    #[error(
        "rank {rank} joined twice, from {} and from {}; give each rank its own number",
        hosts[0], hosts[1]
    )]
    DuplicateRank {
        /// The number.
        rank: u32,
        /// The hosts of the two processes that claim the number.
        hosts: [String; 2],
    },
    /// Two ranks differ in the world size or in a setting that all must share.
    #[error(
        "ranks disagree on {setting}: rank {} on {} has {}, but rank {} on {} has {}; make it the \
         same on every rank",
        ranks[0], hosts[0], values[0], ranks[1], hosts[1], values[1]
    )]
    Disagreement {
        /// The setting's name.
        setting: String,
        /// The two ranks.
        ranks: [u32; 2],
        /// Their hosts.
        hosts: Box<[String; 2]>,
        /// Their values.
        values: Box<[String; 2]>,
    },
    /// Time ran out before every rank had registered.
    #[error(
        "start-up timed out: {} of {size} never joined{}; check that every rank was started and \
         can reach the rendezvous server, or raise the timeout{likely_cause}",
        list(missing), rejected_clause(*rejected)
    )]
    Absent {
        /// The ranks that never joined, in order.
        missing: Vec<u32>,
        /// The world size.
        size: u32,
        /// How many clients had a wrong key or protocol version.
        rejected: u32,
        /// Nothing, or a further sentence on a mistake that would look like this.
        likely_cause: String,
    },
    /// The rendezvous server's address is wrong, or the network does not lead there.
    #[error("{0}")]
    Unreachable(String),
    /// Ranks are waiting at different rendezvous servers.
    #[error(
        "rank {0} and rank {1} each created an id and joined that id, so they wait for each other \
         at different servers. Create the id in one process, and send it to every rank"
    )]
    SeparateIds(u32, u32),
    /// Time ran out at another step.
    #[error("start-up timed out: {0}")]
    Timeout(String),
}

impl Error {
    /// Whether the cause is that time ran out.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Error::Absent { .. } | Error::Timeout(_))
    }

    /// The rank at fault, or the first of them, where one is known.
    pub fn rank(&self) -> Option<u32> {
        match self {
            Error::Lost { rank, .. } | Error::DuplicateRank { rank, .. } => Some(*rank),
            Error::OutOfDescriptors { rank, .. } => rank.as_ref().map(|(rank, _)| *rank),
            Error::Absent { missing, .. } => missing.first().copied(),
            _ => None,
        }
    }

    pub(crate) fn lost(rank: u32, host: &str, why: &Gone) -> Error {
        let gone_reason = match why {
            Gone::Left => "left during start-up".into(),
            Gone::Died(how) => format!("died during start-up: {how}"),
        };
        Error::Lost { rank, host: host.into(), gone_reason }
    }

    pub(crate) fn system(action: impl Display) -> impl FnOnce(io::Error) -> Error {
        move |cause| match is_shortage(&cause) {
            true => Error::out_of_descriptors(&cause),
            false => Error::System { action: action.to_string(), cause: cause.to_string() },
        }
    }

    pub(crate) fn out_of_descriptors(cause: &io::Error) -> Error {
        let limit = Limit::from_io_error(cause).unwrap_or(Limit::Descriptors);
        Error::OutOfDescriptors { rank: None, limit: limit.to_string() }
    }

    /// Whether this process has run out of descriptors, and has yet to say which rank it holds.
    pub(crate) fn is_own_shortage(&self) -> bool {
        matches!(self, Error::OutOfDescriptors { rank: None, .. })
    }

    /// Names `rank` as the one that has run out of descriptors, if this is that process's error.
    pub(crate) fn of_rank(mut self, number: u32, host: &str) -> Error {
        if let Error::OutOfDescriptors { rank, .. } = &mut self {
            rank.get_or_insert_with(|| (number, host.into()));
        }
        self
    }
}

fn who(rank: Option<&(u32, String)>) -> String {
    rank.map_or("this process".into(), |(rank, host)| format!("rank {rank} on {host}"))
}

pub(crate) fn list(ranks: &[u32]) -> String {
    oxccl_log::ranks(ranks.iter().map(|&rank| rank as usize))
}

fn rejected_clause(count: u32) -> String {
    match count {
        0 => String::new(),
        _ => format!(" (connections rejected for a wrong job key or protocol version: {count})"),
    }
}

/// Whether `error` says that the process or the system has no descriptor left.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(Limit::from_io_error(error), Some(Limit::Descriptors | Limit::SystemFiles))
}
