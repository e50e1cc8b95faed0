//! The part of a rank's state that belongs to its channels.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::State;
use crate::council::{Council, LOST_TOUCH};
use crate::message::{Message, Topic};
use crate::visit::Query;
use crate::{Event, Gone, Inbox};

/// For how many abandoned channels the mail is kept.
const ABANDONED_KEPT: usize = 256;

pub(super) struct Mailbox {
    /// Absent while the channel is only reserved, with its events in `held`.
    inbox: Option<Arc<dyn Inbox>>,
    held: Vec<Event>,
    /// Whether this rank has reserved it, and not only been written to on it.
    is_reserved: bool,
    correspondents: BTreeSet<u32>,
    council: Council,
}

impl State {
    pub(crate) fn reserve(&mut self, channel: u64) {
        self.hold(channel);
        self.mailboxes.entry(channel).and_modify(|mailbox| mailbox.is_reserved = true);
    }

    /// Holds the channel's events from now on, starting with those that are known already.
    fn hold(&mut self, channel: u64) {
        if self.mailboxes.contains_key(&channel) {
            return;
        }
        let (council, correspondents) = (Council::new(self.rank), BTreeSet::new());
        let mailbox =
            Mailbox { inbox: None, held: Vec::new(), is_reserved: false, correspondents, council };
        self.mailboxes.insert(channel, mailbox);
        if let Some(Message::Notice { from, bytes, .. }) = self.news.get(&Topic::Notice(channel)) {
            self.post(channel, Event::Notice { from: *from, bytes: bytes.clone() });
        }
        for rank in self.ended.clone() {
            self.in_council(channel, |council| council.discount(rank));
        }
        if let Some(Message::LeftOut { why, .. }) =
            self.news.get(&Topic::LeftOut(channel, self.rank))
        {
            let (rank, why) = (self.rank, why.clone());
            self.in_council(channel, |council| council.lose(rank, || why));
        }
        let mut gone = Vec::from_iter(self.gone.clone());
        // A death may be why the others left, so it comes first.
        gone.sort_by_key(|(_, why)| *why == Gone::Closed);
        gone.into_iter().for_each(|(rank, why)| self.post_gone(channel, rank, why));
    }

    /// Returns the inbox that this displaces, to be dropped outside any lock.
    pub(crate) fn open(&mut self, channel: u64, inbox: Arc<dyn Inbox>) -> Option<Arc<dyn Inbox>> {
        self.reserve(channel);
        let mailbox = self.mailboxes.get_mut(&channel)?;
        self.events.extend(mailbox.held.drain(..).map(|event| (channel, event)));
        mailbox.inbox.replace(inbox)
    }

    /// Returns the channel's inbox, to be dropped outside any lock.
    pub(crate) fn close(&mut self, series: u64, channel: u64) -> Option<Arc<dyn Inbox>> {
        self.used_ids.insert(series, channel);
        let mailbox = self.mailboxes.remove(&channel)?;
        for peer in mailbox.correspondents {
            self.queue(peer, Message::Closed { channel });
        }
        mailbox.inbox
    }

    pub(crate) fn has_closed(&self, channel: u64) -> bool {
        !self.mailboxes.contains_key(&channel) && self.used_ids.contains(channel)
    }

    pub(crate) fn inbox(&self, channel: u64) -> Option<Arc<dyn Inbox>> {
        self.mailboxes.get(&channel)?.inbox.clone()
    }

    pub(crate) fn send(&mut self, channel: u64, to: u32, bytes: Vec<u8>) {
        let Some(mailbox) = self.mailboxes.get_mut(&channel) else { return };
        mailbox.correspondents.insert(to);
        match self.gone.get(&to) {
            Some(Gone::Closed) => self.post(channel, Event::Gone { rank: to, why: Gone::Closed }),
            _ => self.queue(to, Message::Mail { channel, bytes }),
        }
    }

    /// Uses a connection that there is, and otherwise leaves a visit to be made.
    pub(crate) fn send_once(&mut self, channel: u64, to: u32, bytes: Vec<u8>) {
        if self.peers.contains_key(&to) || self.is_cut_off(to) {
            self.send(channel, to, bytes);
        } else {
            self.errands.push_back((to, Query { from: self.rank, channel, bytes }));
        }
    }

    pub(crate) fn announce(&mut self, channel: u64, bytes: Vec<u8>) {
        self.announced += 1;
        let notice = Message::Notice { channel, from: self.rank, number: self.announced, bytes };
        self.flood(Topic::Notice(channel), &notice, self.rank);
    }

    pub(crate) fn enter_council(
        &mut self,
        channel: u64,
        ranks: Arc<[u32]>,
        excluded: &[u32],
        assent: bool,
        needs_quorum: bool,
    ) {
        self.leave_out(channel, excluded, &format!("rank {} of the job excluded it", self.rank));
        self.in_council(channel, |council| council.enter(ranks, excluded, assent, needs_quorum));
    }

    /// Tells the whole job that the channel's agreements go on without `ranks`. One that has been
    /// left out itself has no say.
    pub(crate) fn leave_out(&mut self, channel: u64, ranks: &[u32], why: &str) {
        if self.council(channel).is_some_and(|council| !council.is_left_out()) {
            for &rank in ranks {
                self.act_on(self.rank, Message::LeftOut { channel, rank, why: why.into() });
            }
        }
    }

    pub(crate) fn council(&self, channel: u64) -> Option<&Council> {
        Some(&self.mailboxes.get(&channel)?.council)
    }

    /// Has the channel's council act, and sends what it wrote.
    pub(crate) fn in_council<T>(
        &mut self,
        channel: u64,
        act: impl FnOnce(&mut Council) -> T,
    ) -> Option<T> {
        let mailbox = self.mailboxes.get_mut(&channel)?;
        let result = act(&mut mailbox.council);
        let letters = std::mem::take(&mut mailbox.council.outbox);
        mailbox.correspondents.extend(letters.iter().map(|(to, _)| to));
        // These go ahead of the proposal, so a rank that accepts it has passed them on.
        for rank in std::mem::take(&mut mailbox.council.exclusions) {
            if !self.news.contains_key(&Topic::Death(rank)) {
                let message = Message::LeftOut { channel, rank, why: LOST_TOUCH.into() };
                self.flood(Topic::LeftOut(channel, rank), &message, self.rank);
            }
        }
        for (to, letter) in letters {
            self.queue(to, Message::Council { channel, letter });
        }
        Some(result)
    }

    /// Whether the channel can take what `sender` wrote, now or once it is opened. If the channel is
    /// closed, the sender is told.
    pub(super) fn admit(&mut self, channel: u64, sender: u32) -> bool {
        if !self.has_closed(channel) {
            self.hold(channel);
        }
        let mailbox = self.mailboxes.get_mut(&channel);
        let is_there = mailbox.map(|mailbox| mailbox.correspondents.insert(sender)).is_some();
        if !is_there {
            self.queue(sender, Message::Closed { channel });
        }
        is_there
    }

    /// Notes that `sender` has closed a channel. Once all who wrote to a channel have closed it, and
    /// this rank has not reserved it, its mail is kept only for a while. This rank may be yet to open
    /// the channel, but it may also have closed the channel too long ago to remember.
    pub(super) fn note_abandoned(&mut self, channel: u64, sender: u32) {
        if let Some(mailbox) = self.mailboxes.get_mut(&channel).filter(|it| !it.is_reserved) {
            mailbox.correspondents.remove(&sender);
            self.abandoned.extend(mailbox.correspondents.is_empty().then_some(channel));
        }
        if self.abandoned.len() > ABANDONED_KEPT
            && let Some(oldest) = self.abandoned.pop_front()
            && let Entry::Occupied(entry) = self.mailboxes.entry(oldest)
            && !entry.get().is_reserved
            && entry.get().correspondents.is_empty()
        {
            entry.remove();
        }
    }

    pub(super) fn post_gone(&mut self, channel: u64, rank: u32, why: Gone) {
        let describe = || match &why {
            Gone::Closed => "it had left".into(),
            Gone::Died(how) => format!("it was given up for dead: {how}"),
        };
        self.in_council(channel, |council| council.lose(rank, describe));
        self.post(channel, Event::Gone { rank, why });
    }

    pub(crate) fn post(&mut self, channel: u64, event: Event) {
        match self.mailboxes.get_mut(&channel) {
            Some(Mailbox { inbox: None, held, .. }) => held.push(event),
            Some(_) => self.events.push_back((channel, event)),
            None => {}
        }
    }
}
