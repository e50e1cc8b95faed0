//! How control messages travel between ranks, off the data path, and wait to be handled.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use oxccl_os::lock;
use serde::{Deserialize, Serialize};

/// The most bytes in a control message or an announcement. Decoding never allocates more than the
/// bytes can fill.
pub const MAX_CONTROL_MSG: usize = 64 << 10;

/// The most control messages from one rank that may wait to be handled.
pub const MAX_QUEUED_MSGS: usize = 256;

/// The out-of-band channel among a communicator's ranks. It carries control messages reliably and
/// in order, and no method blocks.
pub trait OobChannel: Send {
    /// Sends `bytes` to a rank, which gets them as [`OobEvent::Message`].
    fn send(&self, to: usize, bytes: Vec<u8>);

    /// As `send`, for a query that may go to every rank. It may be lost or overtake other messages,
    /// so no connection need be kept for it.
    fn send_once(&self, to: usize, bytes: Vec<u8>) {
        self.send(to, bytes);
    }

    /// Sends `bytes` to all other ranks, as [`OobEvent::Announcement`].
    fn announce(&self, bytes: Vec<u8>);

    /// A rank as error messages name it, with its host.
    fn name(&self, rank: usize) -> String;

    /// A rank's rank in the job.
    fn job_rank(&self, rank: usize) -> usize {
        rank
    }

    /// Whether this rank has destroyed `communicator`, as opposed to having it or being yet to make
    /// it. Only [`SharedLinks`](crate::SharedLinks) ask.
    fn has_closed(&self, _communicator: u64) -> bool {
        false
    }

    /// Counts what has happened to a link to `peer`, for operators.
    fn count(&self, _peer: usize, _event: LinkEvent) {}
}

/// Why a link over a network has moved to new connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// Its connections failed, and it resumed on the same paths.
    Resumed,
    /// It gave up a path, and went on over others.
    FailedOver,
    /// It took back a path that it had given up.
    Returned,
}

/// The channel of a communicator that has closed. It sends nothing.
pub struct ClosedChannel;

impl OobChannel for ClosedChannel {
    fn send(&self, _: usize, _: Vec<u8>) {}

    fn announce(&self, _: Vec<u8>) {}

    fn name(&self, rank: usize) -> String {
        format!("rank {rank}")
    }
}

/// What an [`OobChannel`] delivers.
#[derive(Debug)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum OobEvent {
    /// The `bytes` that rank `from` sent.
    Message { from: usize, bytes: Vec<u8> },
    /// The bytes that some rank announced.
    Announcement(Vec<u8>),
    /// `rank` destroyed its communicator or, if `death` describes how, died.
    Gone { rank: usize, death: Option<String> },
}

/// The message in `bytes`, unless it is too long or malformed.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    (bytes.len() <= MAX_CONTROL_MSG).then(|| postcard::from_bytes(bytes).ok())?
}

/// A message as bytes.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("control messages hold only types that postcard encodes")
}

/// The type of control message that one kind of reader gets.
pub trait ControlMessage {
    /// Whether this message makes earlier messages of its kind from the same rank redundant.
    fn replaces_earlier(&self) -> bool;
}

/// What waits for a reader whose messages are `L`.
#[derive(Debug)]
pub enum ControlEvent<L, E> {
    /// A message, and the rank that sent it.
    Message(usize, L),
    /// This rank sent a message that cannot be decoded, or too many messages.
    Malformed(usize),
    /// As [`OobEvent::Gone`].
    Gone(usize, Option<String>),
    /// Any other event of the reader's.
    Other(E),
}

struct PendingEvents<L, E> {
    events: VecDeque<ControlEvent<L, E>>,
    /// How many of the events each rank has sent.
    waiting: BTreeMap<usize, usize>,
}

impl<L: ControlMessage, E> PendingEvents<L, E> {
    fn push(&mut self, event: ControlEvent<L, E>) {
        let (ControlEvent::Message(from, _) | ControlEvent::Malformed(from)) = event else {
            return self.events.push_back(event);
        };
        if self.waiting.get(&from) == Some(&MAX_QUEUED_MSGS) {
            self.drop_replaced(from);
        }
        let waiting = self.waiting.entry(from).or_default();
        match *waiting {
            ..MAX_QUEUED_MSGS => self.events.push_back(event),
            MAX_QUEUED_MSGS => self.events.push_back(ControlEvent::Malformed(from)),
            _ => return,
        }
        *waiting += 1;
    }

    /// Drops those of a rank's messages that later ones replace.
    fn drop_replaced(&mut self, rank: usize) {
        let mut kinds = Vec::new();
        for event in mem::take(&mut self.events).into_iter().rev() {
            if let ControlEvent::Message(from, message) = &event
                && *from == rank
                && message.replaces_earlier()
            {
                if kinds.contains(&mem::discriminant(message)) {
                    self.waiting.entry(rank).and_modify(|waiting| *waiting -= 1);
                    continue;
                }
                kinds.push(mem::discriminant(message));
            }
            self.events.push_front(event);
        }
    }
}

/// Events on their way from the bootstrap thread to whichever thread polls.
pub struct ControlQueue<L, E> {
    has_events: AtomicBool,
    pending: Mutex<PendingEvents<L, E>>,
    waker: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl<L, E> Default for ControlQueue<L, E> {
    fn default() -> Self {
        let pending =
            Mutex::new(PendingEvents { events: VecDeque::new(), waiting: BTreeMap::new() });
        Self { has_events: AtomicBool::new(false), pending, waker: OnceLock::new() }
    }
}

impl<L: ControlMessage, E> ControlQueue<L, E> {
    /// Adds an event, and wakes the reader.
    pub fn post(&self, event: ControlEvent<L, E>) {
        let mut pending = lock(&self.pending);
        pending.push(event);
        self.has_events.store(true, Ordering::Release);
        drop(pending);
        self.wake();
    }

    /// Sets the `waker` that is called after each event, so that some thread polls. It must not
    /// block, and must be set before any event arrives.
    pub fn wake_with(&self, waker: Box<dyn Fn() + Send + Sync>) {
        self.waker.get_or_init(|| waker);
    }

    pub(crate) fn wake(&self) {
        self.waker.get().inspect(|waker| waker());
    }

    /// Whether events are waiting.
    #[inline]
    pub fn has_events(&self) -> bool {
        self.has_events.load(Ordering::Acquire)
    }

    /// The events that were waiting, oldest first.
    pub fn take(&self) -> VecDeque<ControlEvent<L, E>> {
        let mut pending = lock(&self.pending);
        self.has_events.store(false, Ordering::Release);
        pending.waiting.clear();
        mem::take(&mut pending.events)
    }
}
