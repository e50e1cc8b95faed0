//! What happens on a channel, and who is told.

use std::sync::mpsc;

/// Where a channel's events go.
pub trait Inbox: Send + Sync {
    /// Takes one event. It runs on the background thread and must not block, but may call
    /// [`Channel::send`](crate::Channel::send) and [`Channel::announce`](crate::Channel::announce).
    /// Bytes returned for [`Event::Mail`] are mailed back to its sender.
    fn deliver(&self, event: Event) -> Option<Vec<u8>>;
}

/// Replies to mail for channels that this rank has not opened yet.
pub trait EarlyResponder: Send + Sync {
    /// The reply to `bytes`, if they have one. The channel still gets the mail once it is opened,
    /// which may have happened meanwhile.
    /// `has_closed` is [`Job::has_closed`](crate::Job::has_closed).
    ///
    /// It runs on the background thread and must not block.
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
    /// A rank called [`Channel::send`](crate::Channel::send).
    Mail {
        /// The sender.
        from: u32,
        /// What it sent.
        bytes: Vec<u8>,
    },
    /// A rank called [`Channel::announce`](crate::Channel::announce).
    Notice {
        /// The rank that announced it.
        from: u32,
        /// What it announced.
        bytes: Vec<u8>,
    },
    /// A rank will take no more mail. [`Gone::Closed`] may be repeated, and may be followed by
    /// [`Gone::Died`].
    Gone {
        /// The rank, which need not use this channel. It is this very rank if the others gave it
        /// up for dead while it was stopped or cut off.
        rank: u32,
        /// What became of it.
        why: Gone,
    },
}

/// What became of a rank.
#[derive(Clone, Debug, PartialEq)]
pub enum Gone {
    /// It dropped this channel, or left the job in good order.
    Closed,
    /// It died; the text says how that is known.
    Died(String),
}

/// Queues the events for a thread that waits.
impl Inbox for mpsc::Sender<Event> {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        self.send(event).ok().and(None)
    }
}
