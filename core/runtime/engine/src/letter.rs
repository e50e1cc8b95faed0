//! The letters that the ranks of a communicator exchange off the data path.

use std::time::Duration;

use oxccl_link::{ClassCounts, CommInfo, ConnectMsg, ControlMessage, Counts, encode};
use serde::{Deserialize, Serialize};

use crate::{Failure, diary::Account, history::Extract, report::Part};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Letter {
    Connect(ConnectMsg),
    /// The sender is being destroyed, and wants a `Receipt`.
    Closing(ClassCounts),
    Receipt(ClassCounts),
    /// Wants an `Account` of this call, and another when the call begins if it has not yet. The
    /// communicator's parent is for a rank that has not made the communicator.
    Ask {
        call: u64,
        parent: Option<u64>,
    },
    Account(Box<Account>),
    /// The sender will never make the communicator: it has destroyed the parent or, if there is a
    /// failure, has seen the parent fail.
    NeverMade(Option<Failure>),
    /// Answers an `Ask` on a communicator that has failed.
    Failed(Failure),
    RollCall(RollCallMessage),
    /// The sender found that calls differ, and wants a `Ruling` on what to report.
    Accusation(Failure),
    Ruling(Failure),
    /// The sender is leaving, and will answer no `Ask`.
    LastCalls(Extract),
    Switch(Switch),
}

impl ControlMessage for Letter {
    fn replaces_earlier(&self) -> bool {
        matches!(self, Self::Closing(_) | Self::Receipt(_) | Self::Account(_))
    }
}

/// The letter that asks a rank what it is doing, and what its `call` of that number was.
pub(crate) fn question(setup: &CommInfo, call: u64) -> Vec<u8> {
    encode(&Letter::Ask { call, parent: setup.parent })
}

/// What ranks say to each other along a roll call's tree. Ages stand in for times, since clocks
/// differ.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RollCallMessage {
    /// Asks for a report that is no older than this.
    Request(Duration),
    /// The request has been taken on.
    Accepted,
    Report {
        age: Duration,
        part: Part,
    },
}

/// For each lane, how many frames the sender has sent on the shared link.
pub(crate) type Sent = [u64; 2];

/// What two ranks say to each other about their links.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Switch {
    /// Asks for private links. The peer must accept if the shared link is broken.
    Request {
        sent: Sent,
        is_broken: bool,
    },
    Accept(Sent),
    Refuse,
    /// Asks to drop the private links, which have these counts at the sender's end.
    Release([Counts; 2]),
    Released,
    Kept,
}
