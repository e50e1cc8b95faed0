//! The events of a control channel, and the traits that receive them.

use std::sync::mpsc;

/// Receives a control channel's events.
pub trait EventHandler: Send + Sync {
    /// Handles one event. It runs on the bootstrap thread and must not block, but may call
    /// [`send`](crate::ControlChannel::send) and [`announce`](crate::ControlChannel::announce).
    /// Bytes returned for an [`Event::Message`] are sent back to its sender.
    fn deliver(&self, event: Event) -> Option<Vec<u8>>;
}

/// Replies to messages for channels that this rank has not opened yet.
pub trait EarlyResponder: Send + Sync {
    /// The reply to `bytes`, if any. The channel still gets the message when it is opened, which
    /// may have happened meanwhile. `has_closed` is [`Job::has_closed`](crate::Job::has_closed).
    ///
    /// It runs on the bootstrap thread and must not block.
    fn respond(
        &self,
        channel: u64,
        bytes: &[u8],
        has_closed: &dyn Fn(u64) -> bool,
    ) -> Option<Vec<u8>>;
}

/// Something that happened on a channel.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A rank called [`ControlChannel::send`](crate::ControlChannel::send).
    Message {
        /// The sender.
        from: u32,
        /// What it sent.
        bytes: Vec<u8>,
    },
    /// A rank called [`ControlChannel::announce`](crate::ControlChannel::announce).
    Announcement {
        /// The rank that announced it.
        from: u32,
        /// What it announced.
        bytes: Vec<u8>,
    },
    /// A rank will receive no more messages. [`Gone::Left`] may be repeated, and may be followed
    /// by [`Gone::Died`].
    Gone {
        /// The rank, which need not use this channel. It is this rank itself if the others declared
        /// it dead while it was stopped or unreachable.
        rank: u32,
        /// Why the rank is gone.
        why: Gone,
    },
}

/// Why a rank is gone.
#[derive(Clone, Debug, PartialEq)]
pub enum Gone {
    /// The rank dropped this channel, or left the job cleanly.
    Left,
    /// The rank died. The text says how that is known.
    Died(String),
}

/// Queues the events for a thread that waits.
impl EventHandler for mpsc::Sender<Event> {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        self.send(event).ok().and(None)
    }
}
