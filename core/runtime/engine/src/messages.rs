//! The control messages that the engines of a communicator exchange off the data path.

use std::time::Duration;

use oxccl_link::{ClassCounts, CommInfo, ConnectMsg, ControlMessage, Counts, encode};
use serde::{Deserialize, Serialize};

use crate::{CommError, flight_recorder::RankStatus, history::RecentCalls, report::ReportPart};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineMsg {
    Connect(ConnectMsg),
    /// The sender is being destroyed, and wants a `ClosingAck`.
    Closing(ClassCounts),
    ClosingAck(ClassCounts),
    /// Asks for a `RankStatus` about this call, and for another when the call begins if it has not
    /// yet. `parent` lets a rank that has not made the communicator say whether it ever will.
    StatusRequest {
        call: u64,
        parent: Option<u64>,
    },
    RankStatus(Box<RankStatus>),
    /// The sender will never make the communicator: it has destroyed the parent or, if there is an
    /// error, has seen the parent fail.
    NeverMade(Option<CommError>),
    /// Answers a `StatusRequest` on a communicator that has failed.
    Failed(CommError),
    StatusQuery(StatusQueryMessage),
    /// The sender found that calls differ, and wants a `MismatchDecision` on what to report.
    MismatchReport(CommError),
    MismatchDecision(CommError),
    /// The sender is leaving, and will answer no more status requests.
    LastCalls(RecentCalls),
    SwitchMsg(SwitchMsg),
}

impl ControlMessage for EngineMsg {
    fn replaces_earlier(&self) -> bool {
        matches!(self, Self::Closing(_) | Self::ClosingAck(_) | Self::RankStatus(_))
    }
}

/// The message that asks a rank what it is doing, and what its `call` of that number was.
pub(crate) fn status_request(comm: &CommInfo, call: u64) -> Vec<u8> {
    encode(&EngineMsg::StatusRequest { call, parent: comm.parent })
}

/// The messages along a status query's tree. They carry ages and not times, since clocks differ.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StatusQueryMessage {
    /// Asks for a report that is no older than this.
    Request(Duration),
    /// The request has been received, and will be answered.
    Accepted,
    Report {
        age: Duration,
        part: ReportPart,
    },
}

/// For each link class, how many frames the sender has sent on the shared link.
pub(crate) type SentCounts = [u64; 2];

/// The messages with which two ranks switch between shared and private links.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SwitchMsg {
    /// Asks for private links. The peer must accept if the shared link is broken.
    Request {
        sent: SentCounts,
        is_broken: bool,
    },
    Accept(SentCounts),
    Refuse,
    /// Asks to drop the private links, which have these counts at the sender's end.
    Release([Counts; 2]),
    Released,
    Kept,
}
