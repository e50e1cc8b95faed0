//! Messages in one direction, over a plugin's connection. The progress thread runs each [`Channel`].
//!
//! NCCL's interface cannot cancel a request, and NCCL closes a connection only once its requests
//! are done. The runtime, though, posts receives for messages that may never come, and drops
//! connections at any time. A channel bridges the two:
//!
//! - Host memory is copied through [`Staging`] memory, so no request refers to the runtime's.
//! - A message is cut into chunks, which the sender [announces](Announcement) before it sends them.
//!   So the only receive whose send may not be due is the one for the next announcement.
//! - A sender that is dropped announces that it is closing. A receiver that is dropped discards
//!   chunks until then. Both ends then close with nothing in flight.

mod announcement;
mod mailbox;
mod receiver;
mod requests;
mod sender;
mod staging;

use std::{sync::Arc, time::Instant};

use oxccl_sdk::{Error, Result};

pub(crate) use self::mailbox::{Buffer, Mailbox};
use self::{
    announcement::Announcement, receiver::Receiver, requests::Requests, sender::Sender,
    staging::Staging,
};
use crate::{comm::NetComm, service::Service};

/// The most chunks that are unfinished at one end. With an announcement and a flush, that makes the
/// 8 requests that NCCL has on a connection.
const WINDOW: usize = 6;

pub(crate) const PEER_CLOSED: &str = "the peer closed the connection";

/// What both kinds of end have.
struct End {
    mailbox: Arc<Mailbox>,
    requests: Requests,
    staging: Staging,
    /// Whether the peer has closed any connection of the same group, and so all of them.
    has_peer_left: bool,
}

enum Direction {
    Sends(Sender),
    Receives(Receiver),
}

pub(crate) struct Channel {
    end: End,
    direction: Direction,
    /// See [`NetPeer::group`](oxccl_sdk::NetPeer::group).
    pub(crate) group: Option<u64>,
    /// When the last wait before closing began.
    pub(crate) lingers_since: Option<Instant>,
}

impl Channel {
    /// Registers the channel's memory, so it must run on the service thread.
    pub(crate) fn open(
        comm: &Arc<NetComm>,
        mailbox: Arc<Mailbox>,
        service: Arc<Service>,
        (message_limit, group): (usize, Option<u64>),
    ) -> Result<Self> {
        let staging = Staging::new(comm.clone(), service)?;
        let direction = match comm.sends {
            true => Direction::Sends(Sender::new(message_limit)),
            false => Direction::Receives(Receiver::default()),
        };
        let end =
            End { mailbox, requests: Requests::new(comm.clone()), staging, has_peer_left: false };
        Ok(Self { end, direction, group, lingers_since: None })
    }

    pub(crate) fn sends(&self) -> bool {
        matches!(self.direction, Direction::Sends(_))
    }

    /// Moves what can be moved, and returns whether anything did. After an error, the channel must
    /// not be advanced again.
    pub(crate) fn advance(&mut self) -> Result<bool> {
        match &mut self.direction {
            Direction::Sends(sender) => sender.advance(&mut self.end),
            Direction::Receives(receiver) => receiver.advance(&mut self.end),
        }
    }

    /// Whether the peer has announced on this channel that it is closing.
    pub(crate) fn is_closed_by_peer(&self) -> bool {
        matches!(&self.direction, Direction::Receives(receiver) if receiver.is_closed_by_peer)
    }

    pub(crate) fn note_peer_has_left(&mut self) {
        self.end.has_peer_left = true;
    }

    /// Whether the channel has nothing more to do.
    pub(crate) fn is_finished(&self) -> bool {
        !self.has_requests()
            && match &self.direction {
                Direction::Sends(sender) => sender.has_announced_closing,
                Direction::Receives(receiver) => receiver.is_finished(),
            }
    }

    /// Whether the plugin has a request of this channel, or has yet to accept one.
    pub(crate) fn has_requests(&self) -> bool {
        !self.end.requests.is_empty()
    }

    /// Ends the channel, and returns its connection for closing. The runtime gets `why` from any
    /// send or receive that is left.
    pub(crate) fn end(self, why: Error) -> Arc<NetComm> {
        self.end.mailbox.fail(why);
        self.end.requests.comm
    }
}
