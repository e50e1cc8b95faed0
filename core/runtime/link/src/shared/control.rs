//! The control messages that two ranks exchange about their shared link.

use std::convert::Infallible;

use serde::{Deserialize, Serialize};

use crate::{
    ClassCounts, ConnectMsg, ControlEvent, ControlMessage, ControlQueue, OobEvent, decode,
};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SharedLinkMsg {
    Connect(ConnectMsg),
    /// Asks the peer to receive the link's frames, and to answer `Drained`.
    Drain,
    Drained(ClassCounts),
    /// The sender has given the link up, for this reason.
    Broken(String),
}

impl ControlMessage for SharedLinkMsg {
    fn replaces_earlier(&self) -> bool {
        matches!(self, Self::Drained(_))
    }
}

/// The queue through which the bootstrap thread passes control events to a rank's shared links.
#[derive(Default)]
pub struct SharedLinksQueue(pub(super) ControlQueue<SharedLinkMsg, Infallible>);

impl SharedLinksQueue {
    /// Queues `events` for the links.
    pub fn deliver(&self, events: OobEvent) {
        self.0.post(match events {
            OobEvent::Message { from, bytes } => decode(&bytes)
                .map_or(ControlEvent::Malformed(from), |it| ControlEvent::Message(from, it)),
            OobEvent::Gone { rank, death } => ControlEvent::Gone(rank, death),
            OobEvent::Announcement(_) => return,
        });
    }

    /// As [`ControlQueue::wake_with`].
    pub fn wake_with(&self, waker: Box<dyn Fn() + Send + Sync>) {
        self.0.wake_with(waker);
    }
}
