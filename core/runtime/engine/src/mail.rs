//! Takes an engine's news, and answers on the spot what needs no engine.

use std::sync::Arc;

use oxccl_link::{ControlQueue, OobEvent, decode, encode};

use crate::{
    Diaries, Failure,
    diary::{Account, Diary},
    letter::Letter,
};

pub(crate) type Event = oxccl_link::ControlEvent<Letter, Prompt>;

/// What an engine must act on, other than a peer's letter or departure.
#[derive(Debug)]
pub(crate) enum Prompt {
    Failed(Failure),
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

/// What an engine shares with the thread that brings its news.
#[derive(Default)]
pub struct Mailbox {
    pub(crate) queue: ControlQueue<Letter, Prompt>,
    pub(crate) diary: Arc<Diary>,
}

impl Mailbox {
    /// That of communicator `id`, which has these `ranks` of the job, with its diary among
    /// `diaries`.
    pub fn new(diaries: &Arc<Diaries>, id: u64, ranks: Arc<[u32]>) -> Self {
        Self { queue: ControlQueue::default(), diary: diaries.add(id, ranks) }
    }

    /// Leaves `news` for the engine. A question about this rank's calls is answered on the spot
    /// instead, whatever the rank is doing: the bytes returned go back to the sender.
    pub fn deliver(&self, news: OobEvent) -> Option<Vec<u8>> {
        let event = match news {
            OobEvent::Message { from, bytes } => match decode(&bytes) {
                Some(Letter::Ask { call, .. }) => {
                    // The notice is missed by a rank that makes the communicator much later.
                    if let Some(failure) = self.diary.announced_failure() {
                        return Some(encode(&Letter::Failed(failure)));
                    }
                    let account = self.diary.account(call);
                    if account.latest < call {
                        self.prompt(Prompt::Asked { from, call });
                    }
                    return Some(encode(&Letter::Account(account.into())));
                }
                Some(Letter::Accusation(failure)) => {
                    return Some(encode(&Letter::Ruling(self.diary.rule(failure))));
                }
                Some(Letter::Failed(failure)) => Event::Other(Prompt::Failed(failure)),
                Some(letter) => Event::Message(from, letter),
                None => Event::Malformed(from),
            },
            OobEvent::Announcement(bytes) => Event::Other(Prompt::Failed(decode(&bytes)?)),
            OobEvent::Gone { rank, death } => Event::Gone(rank, death),
        };
        self.queue.post(event);
        None
    }

    pub(crate) fn prompt(&self, prompt: Prompt) {
        self.queue.post(Event::Other(prompt));
    }

    /// As [`ControlQueue::wake_with`].
    pub fn wake_with(&self, waker: Box<dyn Fn() + Send + Sync>) {
        self.queue.wake_with(waker);
    }
}

impl Diaries {
    /// The reply to a letter for `communicator` that came before this rank had made it, if the
    /// letter is a question. `has_closed` says whether the rank has destroyed a communicator.
    pub fn reply_early(
        &self,
        communicator: u64,
        letter: &[u8],
        has_closed: &dyn Fn(u64) -> bool,
    ) -> Option<Vec<u8>> {
        let Letter::Ask { call, parent } = decode(letter)? else { return None };
        // The parent is looked at first: a rank that makes the communicator does so before the
        // parent ends, so the later look then finds it.
        let failure = parent.and_then(|id| self.find(id)?.known_failure());
        let has_parent_ended = failure.is_some() || parent.is_some_and(has_closed);
        let reply = match self.find(communicator) {
            Some(diary) => Letter::Account(diary.account(call).into()),
            None if has_closed(communicator) => return None,
            None if has_parent_ended => Letter::NeverMade(failure),
            None => {
                let account = Account { asked: call, elsewhere: self.any_wait(), ..<_>::default() };
                Letter::Account(account.into())
            }
        };
        Some(encode(&reply))
    }
}

/// Delivers `bytes` as a letter and as a notice, and panics unless a letter that it took reads back
/// the same.
#[cfg(any(fuzzing, test))]
pub fn fuzz_letter(bytes: &[u8]) {
    let mailbox = Mailbox::default();
    mailbox.deliver(OobEvent::Message { from: 0, bytes: bytes.into() });
    mailbox.deliver(OobEvent::Announcement(bytes.into()));
    if let Some(again) = decode::<Letter>(bytes).as_ref().map(encode) {
        assert_eq!(decode::<Letter>(&again).as_ref().map(encode).as_ref(), Some(&again));
    }
}

#[cfg(test)]
mod tests;
