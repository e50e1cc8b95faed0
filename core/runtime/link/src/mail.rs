//! How letters travel between ranks, off the data path, and wait to be read.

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

/// The most bytes in a letter or a notice. Nothing in one is given more room than it has bytes for.
pub const LONGEST_LETTER: usize = 64 << 10;

/// The most letters of one rank's that wait to be read.
pub const LETTERS_WAITING: usize = 256;

/// Carries letters among a communicator's ranks, reliably and in order. No method blocks.
pub trait Courier: Send {
    /// Sends `bytes` to a rank, whose mailbox gets them as [`News::Letter`].
    fn send(&self, to: usize, bytes: Vec<u8>);

    /// As `send`, for a question that may go to every rank. It may be lost or overtake other
    /// letters, so that no connection need be kept for it.
    fn send_once(&self, to: usize, bytes: Vec<u8>) {
        self.send(to, bytes);
    }

    /// Sends `bytes` to all other ranks, as [`News::Notice`].
    fn announce(&self, bytes: Vec<u8>);

    /// A rank as messages name it, with its host.
    fn name(&self, rank: usize) -> String;

    /// Whether this rank has destroyed `communicator`, as opposed to having it or being yet to make
    /// it. Only [`SharedLinks`](crate::SharedLinks) ask.
    fn has_closed(&self, _communicator: u64) -> bool {
        false
    }
}

/// The courier of what has closed.
pub struct Nobody;

impl Courier for Nobody {
    fn send(&self, _: usize, _: Vec<u8>) {}

    fn announce(&self, _: Vec<u8>) {}

    fn name(&self, rank: usize) -> String {
        format!("rank {rank}")
    }
}

/// What a courier brings.
#[derive(Debug)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum News {
    /// The `bytes` that rank `from` sent.
    Letter { from: usize, bytes: Vec<u8> },
    /// The bytes that some rank announced.
    Notice(Vec<u8>),
    /// `rank` destroyed its communicator or, if there is a `death` to tell of, died.
    Gone { rank: usize, death: Option<String> },
}

/// The letter in `bytes`, unless it is too long or malformed.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    (bytes.len() <= LONGEST_LETTER).then(|| postcard::from_bytes(bytes).ok())?
}

/// A letter as it travels.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("letters hold only types that postcard encodes")
}

/// The letters that one kind of reader gets.
pub trait Letters {
    /// Whether a later letter of its kind, from the same rank, says all that it does.
    fn is_repeated(&self) -> bool;
}

/// What waits for a reader whose letters are `L`.
#[derive(Debug)]
pub enum Event<L, E> {
    /// A rank's letter.
    Letter(usize, L),
    /// This rank sent something that is no letter, or too many.
    Unreadable(usize),
    /// As [`News::Gone`].
    Gone(usize, Option<String>),
    /// Any other event of the reader's.
    Other(E),
}

struct Backlog<L, E> {
    events: VecDeque<Event<L, E>>,
    /// How many of them each rank has sent.
    waiting: BTreeMap<usize, usize>,
}

impl<L: Letters, E> Backlog<L, E> {
    fn push(&mut self, event: Event<L, E>) {
        let (Event::Letter(from, _) | Event::Unreadable(from)) = event else {
            return self.events.push_back(event);
        };
        if self.waiting.get(&from) == Some(&LETTERS_WAITING) {
            self.drop_repeats(from);
        }
        let waiting = self.waiting.entry(from).or_default();
        match *waiting {
            ..LETTERS_WAITING => self.events.push_back(event),
            LETTERS_WAITING => self.events.push_back(Event::Unreadable(from)),
            _ => return,
        }
        *waiting += 1;
    }

    /// Drops the letters of a rank's that its later ones repeat.
    fn drop_repeats(&mut self, rank: usize) {
        let mut kinds = Vec::new();
        for event in mem::take(&mut self.events).into_iter().rev() {
            if let Event::Letter(from, letter) = &event
                && *from == rank
                && letter.is_repeated()
            {
                if kinds.contains(&mem::discriminant(letter)) {
                    self.waiting.entry(rank).and_modify(|waiting| *waiting -= 1);
                    continue;
                }
                kinds.push(mem::discriminant(letter));
            }
            self.events.push_front(event);
        }
    }
}

/// Events, on their way from the thread that brings news to whichever thread polls.
pub struct Queue<L, E> {
    has_news: AtomicBool,
    backlog: Mutex<Backlog<L, E>>,
    waker: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl<L, E> Default for Queue<L, E> {
    fn default() -> Self {
        let backlog = Mutex::new(Backlog { events: VecDeque::new(), waiting: BTreeMap::new() });
        Self { has_news: AtomicBool::new(false), backlog, waker: OnceLock::new() }
    }
}

impl<L: Letters, E> Queue<L, E> {
    /// Adds an event, and wakes the reader.
    pub fn post(&self, event: Event<L, E>) {
        let mut backlog = lock(&self.backlog);
        backlog.push(event);
        self.has_news.store(true, Ordering::Release);
        drop(backlog);
        self.wake();
    }

    /// Has `waker` called after each piece of news, so that somebody polls. It must not block, and
    /// must be given before any news comes.
    pub fn wake_with(&self, waker: Box<dyn Fn() + Send + Sync>) {
        self.waker.get_or_init(|| waker);
    }

    pub(crate) fn wake(&self) {
        self.waker.get().inspect(|waker| waker());
    }

    /// Whether news is waiting to be read.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Ordering::Acquire)
    }

    /// The events that were waiting, oldest first.
    pub fn take(&self) -> VecDeque<Event<L, E>> {
        let mut backlog = lock(&self.backlog);
        self.has_news.store(false, Ordering::Release);
        backlog.waiting.clear();
        mem::take(&mut backlog.events)
    }
}
