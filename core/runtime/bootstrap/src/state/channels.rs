//! The part of a rank's state that belongs to its channels.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::State;
use crate::agreement::{Agreement, UNREACHABLE};
use crate::message::{Message, Topic};
use crate::query::Query;
use crate::{Event, EventHandler, Gone};

/// The number of abandoned channels whose messages are kept.
const ABANDONED_KEPT: usize = 256;

pub(super) struct ChannelState {
    /// Absent while the channel is only reserved, with its events in `held`.
    handler: Option<Arc<dyn EventHandler>>,
    held: Vec<Event>,
    /// Whether this rank has reserved the channel, and has not merely received messages on it.
    is_reserved: bool,
    /// The ranks that this channel has exchanged messages with. They are told when it closes.
    contacts: BTreeSet<u32>,
    agreement: Agreement,
}

impl State {
    pub(crate) fn reserve(&mut self, channel: u64) {
        self.hold(channel);
        self.channels.entry(channel).and_modify(|channel_state| channel_state.is_reserved = true);
    }

    /// Holds the channel's events from now on, starting with those that are known already.
    fn hold(&mut self, channel: u64) {
        if self.channels.contains_key(&channel) {
            return;
        }
        let agreement = Agreement::new(self.rank);
        let contacts = BTreeSet::new();
        let channel_state = ChannelState {
            handler: None,
            held: Vec::new(),
            is_reserved: false,
            contacts,
            agreement,
        };
        self.channels.insert(channel, channel_state);
        if let Some(Message::Announcement { from, bytes, .. }) =
            self.flooded.get(&Topic::Announcement(channel))
        {
            self.deliver(channel, Event::Announcement { from: *from, bytes: bytes.clone() });
        }
        for rank in self.ended.clone() {
            self.with_agreement(channel, |agreement| agreement.mark_non_voting(rank));
        }
        if let Some(Message::LeftOut { why, .. }) =
            self.flooded.get(&Topic::LeftOut(channel, self.rank))
        {
            let rank = self.rank;
            let why = why.clone();
            self.with_agreement(channel, |agreement| agreement.mark_absent(rank, || why));
        }
        let mut gone = Vec::from_iter(self.gone.clone());
        // A death may be why the others left, so it comes first.
        gone.sort_by_key(|(_, why)| *why == Gone::Left);
        gone.into_iter().for_each(|(rank, why)| self.deliver_gone(channel, rank, why));
    }

    /// Returns the handler that this replaces, to be dropped outside any lock.
    pub(crate) fn open(
        &mut self,
        channel: u64,
        handler: Arc<dyn EventHandler>,
    ) -> Option<Arc<dyn EventHandler>> {
        self.reserve(channel);
        let channel_state = self.channels.get_mut(&channel)?;
        self.events.extend(channel_state.held.drain(..).map(|event| (channel, event)));
        channel_state.handler.replace(handler)
    }

    /// Returns the channel's handler, to be dropped outside any lock.
    pub(crate) fn close(&mut self, series: u64, channel: u64) -> Option<Arc<dyn EventHandler>> {
        self.used_ids.insert(series, channel);
        let channel_state = self.channels.remove(&channel)?;
        for peer in channel_state.contacts {
            self.queue(peer, Message::Closed { channel });
        }
        channel_state.handler
    }

    pub(crate) fn has_closed(&self, channel: u64) -> bool {
        !self.channels.contains_key(&channel) && self.used_ids.contains(channel)
    }

    pub(crate) fn handler(&self, channel: u64) -> Option<Arc<dyn EventHandler>> {
        self.channels.get(&channel)?.handler.clone()
    }

    pub(crate) fn send(&mut self, channel: u64, to: u32, bytes: Vec<u8>) {
        let Some(channel_state) = self.channels.get_mut(&channel) else { return };
        channel_state.contacts.insert(to);
        match self.gone.get(&to) {
            Some(Gone::Left) => self.deliver(channel, Event::Gone { rank: to, why: Gone::Left }),
            _ => self.queue(to, Message::Direct { channel, bytes }),
        }
    }

    /// Uses an existing connection, or else queues a one-shot query.
    pub(crate) fn send_once(&mut self, channel: u64, to: u32, bytes: Vec<u8>) {
        if self.peers.contains_key(&to) || self.is_cut_off(to) {
            self.send(channel, to, bytes);
        } else {
            self.pending_queries.push_back((to, Query { from: self.rank, channel, bytes }));
        }
    }

    pub(crate) fn announce(&mut self, channel: u64, bytes: Vec<u8>) {
        self.announced += 1;
        let announcement =
            Message::Announcement { channel, from: self.rank, number: self.announced, bytes };
        self.flood(Topic::Announcement(channel), &announcement, self.rank);
    }

    pub(crate) fn enter_agreement(
        &mut self,
        channel: u64,
        ranks: Arc<[u32]>,
        excluded: &[u32],
        joined: bool,
        needs_quorum: bool,
    ) {
        self.leave_out(channel, excluded, &format!("rank {} of the job excluded it", self.rank));
        self.with_agreement(channel, |agreement| {
            agreement.enter(ranks, excluded, joined, needs_quorum)
        });
    }

    /// Tells the whole job that the channel's agreements continue without `ranks`. A rank that has
    /// been left out itself cannot exclude others.
    pub(crate) fn leave_out(&mut self, channel: u64, ranks: &[u32], why: &str) {
        if self.agreement(channel).is_some_and(|agreement| !agreement.is_left_out()) {
            for &rank in ranks {
                self.handle_message(self.rank, Message::LeftOut { channel, rank, why: why.into() });
            }
        }
    }

    pub(crate) fn agreement(&self, channel: u64) -> Option<&Agreement> {
        Some(&self.channels.get(&channel)?.agreement)
    }

    /// Runs `act` on the channel's agreement, and sends the messages that result.
    pub(crate) fn with_agreement<T>(
        &mut self,
        channel: u64,
        act: impl FnOnce(&mut Agreement) -> T,
    ) -> Option<T> {
        let channel_state = self.channels.get_mut(&channel)?;
        let result = act(&mut channel_state.agreement);
        let messages = std::mem::take(&mut channel_state.agreement.outbox);
        channel_state.contacts.extend(messages.iter().map(|(to, _)| to));
        // `LeftOut` messages go ahead of the proposal, so a rank that accepts the proposal has
        // forwarded them.
        for rank in std::mem::take(&mut channel_state.agreement.left_out_to_flood) {
            if !self.flooded.contains_key(&Topic::Death(rank)) {
                let message = Message::LeftOut { channel, rank, why: UNREACHABLE.into() };
                self.flood(Topic::LeftOut(channel, rank), &message, self.rank);
            }
        }
        for (to, message) in messages {
            self.queue(to, Message::Agreement { channel, message });
        }
        Some(result)
    }

    /// Whether the channel can receive `sender`'s message, now or once it is opened. If the channel
    /// is closed, the sender is told.
    pub(super) fn accept_sender(&mut self, channel: u64, sender: u32) -> bool {
        if !self.has_closed(channel) {
            self.hold(channel);
        }
        let channel_state = self.channels.get_mut(&channel);
        let is_there =
            channel_state.map(|channel_state| channel_state.contacts.insert(sender)).is_some();
        if !is_there {
            self.queue(sender, Message::Closed { channel });
        }
        is_there
    }

    /// Records that `sender` has closed a channel. Once all senders have closed a channel that this
    /// rank has not reserved, its messages are kept only for a while. This rank may have yet to
    /// open the channel, but it may also have closed the channel too long ago to remember.
    pub(super) fn note_abandoned(&mut self, channel: u64, sender: u32) {
        if let Some(channel_state) = self.channels.get_mut(&channel).filter(|it| !it.is_reserved) {
            channel_state.contacts.remove(&sender);
            self.abandoned.extend(channel_state.contacts.is_empty().then_some(channel));
        }
        if self.abandoned.len() > ABANDONED_KEPT
            && let Some(oldest) = self.abandoned.pop_front()
            && let Entry::Occupied(entry) = self.channels.entry(oldest)
            && !entry.get().is_reserved
            && entry.get().contacts.is_empty()
        {
            entry.remove();
        }
    }

    pub(super) fn deliver_gone(&mut self, channel: u64, rank: u32, why: Gone) {
        let describe = || match &why {
            Gone::Left => "it had left".into(),
            Gone::Died(how) => format!("it was declared dead: {how}"),
        };
        self.with_agreement(channel, |agreement| agreement.mark_absent(rank, describe));
        self.deliver(channel, Event::Gone { rank, why });
    }

    pub(crate) fn deliver(&mut self, channel: u64, event: Event) {
        match self.channels.get_mut(&channel) {
            Some(ChannelState { handler: None, held, .. }) => held.push(event),
            Some(_) => self.events.push_back((channel, event)),
            None => {}
        }
    }
}
