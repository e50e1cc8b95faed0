//! The letters that the ranks of a communicator exchange off the data path.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::{
        Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use serde::{Deserialize, Serialize};

use crate::{
    Failure,
    connect::{Card, Note, Verdict},
    diary::{Account, Diary},
    engine::Switch,
    history::Extract,
    link::Lane,
    watch::RollCallMessage,
};

/// The most bytes in a letter or a notice. Nothing in one is given more room than it has bytes for.
const LONGEST_LETTER: usize = 64 << 10;

/// The most letters of one rank's that wait for the engine.
const LETTERS_WAITING: usize = 256;

/// Carries letters among a communicator's ranks, reliably and in order. No method blocks.
pub trait Courier: Send {
    /// Sends `bytes` to a rank, whose [`Mailbox`] gets them as [`News::Letter`].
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

/// The courier of an engine that has closed.
pub(crate) struct Nobody;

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

/// How many frames have passed each way on each lane's network link.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) sent: [u64; 2],
    pub(crate) received: [u64; 2],
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Letter {
    Card(Card),
    Verdict(Verdict),
    Link(Lane, Note),
    /// The sender is being destroyed, and wants a `Receipt`.
    Closing(Tally),
    Receipt(Tally),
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
    /// The sender needs the frames on a shared link taken in, and wants a `Receipt`.
    Drain,
    /// The sender has given up a shared link, for this reason.
    Broken(String),
}

impl Letter {
    /// Whether a later one of its kind, from the same rank, says all that it does.
    fn is_repeated(&self) -> bool {
        matches!(self, Self::Closing(_) | Self::Receipt(_) | Self::Account(_))
    }
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    (bytes.len() <= LONGEST_LETTER).then(|| postcard::from_bytes(bytes).ok())?
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("letters hold only types that postcard encodes")
}

#[derive(Debug)]
pub(crate) enum Event {
    Letter(usize, Letter),
    Unreadable(usize),
    Failed(Failure),
    Gone(usize, Option<String>),
    /// A rank has asked about a call that had not begun.
    Asked {
        from: usize,
        call: u64,
    },
    /// The rank's budget wants the communicator's private links back.
    ReleaseLinks,
    /// The rank's budget wants the communicator's caches freed.
    Trim,
}

#[derive(Debug, Default)]
struct Queue {
    events: VecDeque<Event>,
    /// How many of them each rank has sent.
    waiting: BTreeMap<usize, usize>,
}

impl Queue {
    fn push(&mut self, event: Event) {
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

/// What an engine shares with the thread that brings its news.
#[derive(Default)]
pub struct Mailbox {
    has_news: AtomicBool,
    queue: Mutex<Queue>,
    waker: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub(crate) diary: Diary,
}

impl Mailbox {
    /// Leaves `news` for the engine. A question about this rank's calls is answered on the spot
    /// instead, whatever the rank is doing: the bytes returned go back to the sender.
    pub fn deliver(&self, news: News) -> Option<Vec<u8>> {
        let event = match news {
            News::Letter { from, bytes } => match decode(&bytes) {
                Some(Letter::Ask { call, .. }) => {
                    // The notice is missed by a rank that makes the communicator much later.
                    if let Some(failure) = self.diary.announced_failure() {
                        return Some(encode(&Letter::Failed(failure)));
                    }
                    let account = self.diary.account(call);
                    if account.latest < call {
                        self.post(Event::Asked { from, call });
                    }
                    return Some(encode(&Letter::Account(account.into())));
                }
                Some(Letter::Accusation(failure)) => {
                    return Some(encode(&Letter::Ruling(self.diary.rule(failure))));
                }
                Some(Letter::Failed(failure)) => Event::Failed(failure),
                Some(letter) => Event::Letter(from, letter),
                None => Event::Unreadable(from),
            },
            News::Notice(bytes) => Event::Failed(decode(&bytes)?),
            News::Gone { rank, death } => Event::Gone(rank, death),
        };
        self.post(event);
        None
    }

    pub(crate) fn post(&self, event: Event) {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.push(event);
        self.has_news.store(true, Ordering::Release);
        drop(queue);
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

    /// Whether news is waiting for the engine to be polled.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Ordering::Acquire)
    }

    pub(crate) fn take(&self) -> VecDeque<Event> {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        self.has_news.store(false, Ordering::Release);
        mem::take(&mut *queue).events
    }
}

/// Delivers `bytes` as a letter and as a notice, and panics unless a letter that it took reads back
/// the same.
#[cfg(any(fuzzing, test))]
pub fn fuzz_letter(bytes: &[u8]) {
    let mailbox = Mailbox::default();
    mailbox.deliver(News::Letter { from: 0, bytes: bytes.into() });
    mailbox.deliver(News::Notice(bytes.into()));
    if let Some(again) = decode::<Letter>(bytes).as_ref().map(encode) {
        assert_eq!(decode::<Letter>(&again).as_ref().map(encode).as_ref(), Some(&again));
    }
}

#[cfg(test)]
mod tests;
