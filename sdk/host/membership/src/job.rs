//! What a rank holds once the job has met.

use std::fmt;
use std::sync::Arc;

use crate::node::Node;
use crate::{Error, Meeting, Member, Seat, join, wire};

/// A handle on one rank's place in a job.
///
/// When the last handle and [`Channel`] are dropped the rank leaves: it sends what is queued and
/// a goodbye, waits up to two seconds for them to arrive, and closes its sockets.
#[derive(Clone)]
pub struct Job(Arc<Presence>);

/// Leaves the job when dropped. The rank's tasks hold the node but never this.
struct Presence(Arc<Node>);

/// One communicator's line to the other ranks. It keeps the [`Job`] alive.
///
/// When it is dropped, every rank that it exchanged mail with gets [`Gone::Closed`], after all
/// earlier mail and after any notice that this rank announced or was given on the channel.
#[derive(Debug)]
pub struct Channel {
    job: Job,
    id: u64,
}

/// Where a channel's events go.
pub trait Inbox: Send + Sync {
    /// Takes one event. It runs on the background thread and must not block, but may call
    /// [`Channel::send`] and [`Channel::announce`]. Bytes returned for [`Event::Mail`] are mailed
    /// back to its sender.
    fn deliver(&self, event: Event) -> Option<Vec<u8>>;
}

/// Something that happened on a channel.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A rank called [`Channel::send`].
    Mail {
        /// The sender.
        from: u32,
        /// What it sent.
        bytes: Vec<u8>,
    },
    /// A rank called [`Channel::announce`].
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

impl Job {
    /// Takes `seat` at `meeting`, and blocks until every rank has. A rank that dies after checking
    /// in does not fail this call: its death is delivered when a channel is opened.
    pub fn join(meeting: Meeting<'_>, seat: Seat) -> Result<Job, Error> {
        join::join(meeting, seat)
    }

    pub(crate) fn new(node: Arc<Node>) -> Job {
        Job(Arc::new(Presence(node)))
    }

    pub(crate) fn node(&self) -> &Node {
        &self.0.0
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.node().rank
    }

    /// All ranks, in order.
    pub fn members(&self) -> &[Member] {
        &self.node().roster.members
    }

    /// A key that all ranks of this run share. It differs by `context`, and between two runs with
    /// one job key.
    pub fn derive_key(&self, context: &str) -> [u8; 32] {
        blake3::derive_key(context, [self.node().secret, self.node().roster.nonce].as_flattened())
    }

    /// Starts delivering channel `id`'s events to `inbox`. Those already known, such as deaths,
    /// are delivered before this returns. An id serves once in a job.
    ///
    /// Channel 0's mail is held until it is opened. Any other channel must be opened by all its
    /// users before one of them sends, because mail for it is otherwise answered with
    /// [`Gone::Closed`].
    pub fn open(&self, id: u64, inbox: Arc<dyn Inbox>) -> Channel {
        self.node().open(id, inbox);
        Channel { job: self.clone(), id }
    }
}

impl Channel {
    /// Queues up to 64 KiB for another rank, to arrive once and in order. Never blocks. Mail that
    /// is longer, or not for another rank, is logged as an error and dropped.
    pub fn send(&self, to: u32, bytes: Vec<u8>) {
        self.job.node().send(self.id, to, bytes);
    }

    /// Floods a notice, cut to 64 KiB, to every other rank that has this channel open. Never
    /// blocks. A rank heeds only the first notice that it sees for a channel, its own included.
    pub fn announce(&self, mut bytes: Vec<u8>) {
        bytes.truncate(wire::MAX_MAIL);
        self.job.node().update(|state| state.announce(self.id, bytes));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.job.node().is_inherited() {
            drop(self.job.node().update(|state| state.close(self.id)));
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.leave();
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Job");
        fields.field("rank", &self.rank()).field("size", &self.members().len()).finish()
    }
}
