//! The letters that the ranks of a communicator exchange off the data path.

use std::{
    collections::VecDeque,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use serde::{Deserialize, Serialize};

use crate::{
    Failure,
    connect::{Card, Invitation, Verdict},
    description::Description,
    history::History,
    link::Lane,
};

/// Carries letters among a communicator's ranks, reliably and in order. No method blocks.
pub trait Courier: Send {
    /// Sends `bytes` to a rank, whose [`Mailbox`] gets them as [`News::Letter`].
    fn send(&self, to: usize, bytes: Vec<u8>);

    /// Sends `bytes` to all other ranks, as [`News::Notice`].
    fn announce(&self, bytes: Vec<u8>);

    /// A rank as messages name it, with its host.
    fn name(&self, rank: usize) -> String;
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

/// A rank's answer to "what was your call number so-and-so?".
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Account {
    pub(crate) asked: u64,
    pub(crate) call: Option<Description>,
    pub(crate) latest: u64,
    pub(crate) latest_call: Option<Description>,
    /// The rank that holds it up in that call, however indirectly, if it has worked that out.
    pub(crate) held_up_by: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Letter {
    Card(Card),
    Verdict(Verdict),
    Invitation(Lane, Invitation),
    /// The sender's ends of the connections of that attempt are made.
    Ready(Lane, crate::connect::Attempt),
    /// The sender is being destroyed, and wants a `Receipt`.
    Closing(Tally),
    Receipt(Tally),
    Ask(u64),
    Account(Account),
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
}

/// What an engine shares with the thread that brings its news.
#[derive(Debug, Default)]
pub struct Mailbox {
    has_news: AtomicBool,
    events: Mutex<VecDeque<Event>>,
    pub(crate) history: History,
    /// A call of this rank's, and the rank that holds it up.
    held_up: Mutex<Option<(u64, usize)>>,
}

impl Mailbox {
    /// Leaves `news` for the engine. A question about this rank's calls is answered on the spot
    /// instead, whatever the rank is doing: the bytes returned go back to the sender.
    pub fn deliver(&self, news: News) -> Option<Vec<u8>> {
        let event = match news {
            News::Letter { from, bytes } => match postcard::from_bytes(&bytes) {
                Ok(Letter::Ask(asked)) => {
                    return Some(encode(&Letter::Account(self.account(asked))));
                }
                Ok(letter) => Event::Letter(from, letter),
                Err(_) => Event::Unreadable(from),
            },
            News::Notice(bytes) => Event::Failed(postcard::from_bytes(&bytes).ok()?),
            News::Gone { rank, death } => Event::Gone(rank, death),
        };
        let mut events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        events.push_back(event);
        self.has_news.store(true, Ordering::Release);
        None
    }

    /// Whether news is waiting for the engine to be polled.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Ordering::Acquire)
    }

    pub(crate) fn take(&self) -> VecDeque<Event> {
        let mut events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        self.has_news.store(false, Ordering::Release);
        std::mem::take(&mut events)
    }

    pub(crate) fn blame(&self, sequence: u64, rank: usize) {
        *self.held_up.lock().unwrap_or_else(PoisonError::into_inner) = Some((sequence, rank));
    }

    fn account(&self, asked: u64) -> Account {
        let held_up = *self.held_up.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = self.history.latest();
        Account {
            asked,
            call: self.history.get(asked),
            latest,
            latest_call: self.history.get(latest),
            held_up_by: held_up.filter(|held| held.0 == latest).map(|held| held.1),
        }
    }
}
