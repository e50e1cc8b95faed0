//! One rank's protocol after start-up: direct messages, announcements, deaths and goodbyes. It is a
//! state machine with no sockets or clock, which [`crate::member`] runs.

mod channels;
mod closed;
mod seen;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use self::{channels::ChannelState, closed::UsedIds, seen::SeenNumbers};
use crate::{
    Event, Gone,
    message::{Frame, Message, START_UP_CHANNEL, Topic},
    query::Query,
    rank_table,
};

/// How many flooded messages about channels are kept, beyond one for each rank.
const FLOODED_KEPT: usize = 256;
/// A rank that leaves more bytes than this unacknowledged is declared dead.
const MAX_BACKLOG: usize = 64 << 20;

/// A rank that this rank has, or wants, a connection with.
#[derive(Default)]
struct Peer {
    unacknowledged: VecDeque<Message>,
    /// The bytes of memory that `unacknowledged` takes.
    backlog: usize,
    acknowledged: u64,
    received: u64,
    has_connected: bool,
    /// How many messages the peer must acknowledge to know of every agreement that left it out.
    left_out_notices_end: u64,
}

#[derive(Default)]
pub(crate) struct State {
    rank: u32,
    size: u32,
    peers: BTreeMap<u32, Peer>,
    gone: BTreeMap<u32, Gone>,
    /// Ranks that are proved to have left the job or to have ended. Other gone ranks may be alive.
    ended: BTreeSet<u32>,
    /// The first flooded message on each topic, which every new peer is sent.
    flooded: BTreeMap<Topic, Message>,
    /// The topics of `flooded` that are about channels, oldest first.
    expiring: VecDeque<Topic>,
    /// How many announcements this rank has made.
    announced: u64,
    /// The numbers of each rank's announcements. Without them, a burst of more than `FLOODED_KEPT`
    /// announcements could circle the job for ever.
    seen_announcements: BTreeMap<u32, SeenNumbers>,
    /// Ranks with which this rank exchanges heartbeats, in place of neighbours that have died.
    substitute_neighbours: BTreeSet<u32>,
    channels: BTreeMap<u64, ChannelState>,
    used_ids: UsedIds,
    /// Channels that others used and closed before this rank reserved them, oldest first.
    abandoned: VecDeque<u64>,
    leaving: bool,
    /// Events for the member's task to deliver, each with its channel.
    pub(crate) events: VecDeque<(u64, Event)>,
    /// Copies of messages for channels that are not open yet, each with its channel and sender.
    pub(crate) early_messages: VecDeque<(u64, u32, Vec<u8>)>,
    /// Peers whose tasks must be started or woken.
    pub(crate) dirty_peers: BTreeSet<u32>,
    /// One-shot queries to send, each with its destination.
    pub(crate) pending_queries: VecDeque<(u32, Query)>,
}

/// The methods that the rank's owner calls.
impl State {
    pub(crate) fn new(rank: u32, size: u32) -> State {
        let mut state = State { rank, size, ..State::default() };
        // Events on these channels during start-up count, even if their sender leaves at once.
        [0, START_UP_CHANNEL].into_iter().for_each(|channel| state.reserve(channel));
        rank_table::neighbours(rank, size).into_iter().for_each(|peer| state.add_peer(peer));
        state
    }

    pub(crate) fn leave(&mut self) {
        for peer in Vec::from_iter(self.peers.keys().copied()) {
            self.queue(peer, Message::Goodbye);
        }
        self.leaving = true;
    }

    /// Whether every peer has acknowledged the goodbye or is gone.
    pub(crate) fn has_left(&self) -> bool {
        self.leaving && self.peers.keys().all(|peer| self.is_cut_off(*peer))
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving
    }

    /// Whether every message has been acknowledged.
    pub(crate) fn is_flushed(&self) -> bool {
        self.peers.values().all(|peer| peer.unacknowledged.is_empty())
    }

    pub(crate) fn gone_reason(&self, rank: u32) -> Option<&Gone> {
        self.gone.get(&rank)
    }

    /// The neighbours that have neither been heard from nor given up.
    pub(crate) fn unconnected_neighbours(&self) -> Vec<u32> {
        let neighbours = rank_table::neighbours(self.rank, self.size).into_iter();
        neighbours.filter(|peer| !self.has_connected(*peer) && !self.is_cut_off(*peer)).collect()
    }
}

/// The methods that the peers' tasks call.
impl State {
    /// Whether `peer` is gone, or this rank itself has been declared dead.
    pub(crate) fn is_cut_off(&self, peer: u32) -> bool {
        self.gone.contains_key(&peer) || self.gone.contains_key(&self.rank)
    }

    /// Whether `peer` has ever connected to this rank, and so must send it a goodbye.
    pub(crate) fn has_connected(&self, peer: u32) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.has_connected)
    }

    pub(crate) fn has_ended(&self, peer: u32) -> bool {
        self.ended.contains(&peer)
    }

    /// Whether `peer` has yet to acknowledge that it is left out of some agreement.
    pub(crate) fn has_unacked_left_out(&self, peer: u32) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.acknowledged < peer.left_out_notices_end)
    }

    /// Whether most of this rank's neighbours have left, so that the job seems to be ending, and
    /// nobody may be there to answer [`Self::ask_about`].
    pub(crate) fn is_job_ending(&self) -> bool {
        let neighbours = rank_table::neighbours(self.rank, self.size);
        let left = neighbours.iter().filter(|rank| self.gone_reason(**rank) == Some(&Gone::Left));
        2 * left.count() > neighbours.len()
    }

    /// Asks the whole job for proof that `rank` has ended.
    pub(crate) fn ask_about(&mut self, rank: u32) {
        self.handle_message(self.rank, Message::ProofRequest { rank });
    }

    /// Records proof that `rank` has ended. The proof is flooded only if the job has heard of a
    /// problem with that rank, so a job that ends cleanly floods nothing.
    pub(crate) fn note_ended(&mut self, rank: u32) {
        let is_new = self.ended.insert(rank);
        if [Topic::Death(rank), Topic::ProofRequest(rank)]
            .iter()
            .any(|t| self.flooded.contains_key(t))
        {
            self.flood(Topic::Ended(rank), &Message::Ended { rank }, self.rank);
        }
        if is_new {
            for channel in Vec::from_iter(self.channels.keys().copied()) {
                self.with_agreement(channel, |agreement| agreement.mark_non_voting(rank));
            }
        }
    }

    pub(crate) fn is_substitute(&self, peer: u32) -> bool {
        self.substitute_neighbours.contains(&peer)
    }

    pub(crate) fn mark_connected(&mut self, peer: u32) {
        self.add_peer(peer);
        self.peers.entry(peer).or_default().has_connected = true;
    }

    /// The frame that tells `peer` how much has arrived from it, or that it has been declared dead.
    pub(crate) fn status_frame(&self, peer: u32) -> Frame {
        match self.flooded.get(&Topic::Death(peer)) {
            Some(Message::Died { how, .. }) => Frame::DeclaredDead(how.clone()),
            _ => Frame::Ack(self.peers.get(&peer).map_or(0, |peer| peer.received)),
        }
    }

    /// The first unacknowledged message for `peer` at or after `cursor`, which moves past it.
    pub(crate) fn next_frame(&self, peer: u32, cursor: &mut u64) -> Option<Frame> {
        let peer = self.peers.get(&peer)?;
        let number = peer.acknowledged.max(*cursor);
        let message = peer.unacknowledged.get((number - peer.acknowledged) as usize)?;
        *cursor = number + 1;
        Some(Frame::Message(number, message.clone()))
    }

    pub(crate) fn receive(&mut self, from: u32, frame: Frame) {
        if self.is_cut_off(from) {
            return;
        }
        self.mark_connected(from);
        let peer = self.peers.entry(from).or_default();
        match frame {
            Frame::Ack(count) => {
                while peer.acknowledged < count
                    && let Some(message) = peer.unacknowledged.pop_front()
                {
                    peer.backlog -= message.memory_size();
                    peer.acknowledged += 1;
                }
                if self.leaving && peer.unacknowledged.is_empty() {
                    self.mark_gone(from, Gone::Left);
                }
            }
            // Any other number is a repeat from before a reconnection.
            Frame::Message(number, message) if number == peer.received => {
                peer.received += 1;
                self.handle_message(from, message);
            }
            Frame::Message(..)
            | Frame::Ping
            | Frame::LivenessConn(_)
            | Frame::LivenessConnAccepted { .. } => {}
            Frame::DeclaredDead(how) => self.mark_gone(self.rank, Gone::Died(how)),
        }
    }

    /// Declares `rank` dead to the whole job.
    pub(crate) fn declare_dead(&mut self, rank: u32, how: String) {
        if self.leaving {
            // The rank may just have left too, and its other neighbours will know better.
            self.mark_gone(rank, Gone::Left);
        } else if !self.is_cut_off(rank) {
            self.handle_message(self.rank, Message::Died { rank, how });
        }
    }

    /// Marks `rank` as gone, and tells only this rank's channels. A death overrides a clean exit.
    pub(crate) fn mark_gone(&mut self, rank: u32, why: Gone) {
        if self.gone.get(&rank).is_some_and(|known| *known != Gone::Left || why == Gone::Left) {
            return;
        }
        oxccl_log::info!(BOOTSTRAP | RAS, self.rank as usize, "rank {rank} is gone: {why:?}");
        if let Some(peer) = self.peers.get_mut(&rank) {
            peer.unacknowledged = VecDeque::new();
            peer.backlog = 0;
            self.dirty_peers.insert(rank);
        }
        if rank == self.rank {
            self.dirty_peers.extend(self.peers.keys());
        }
        self.gone.insert(rank, why.clone());
        for channel in Vec::from_iter(self.channels.keys().copied()) {
            self.deliver_gone(channel, rank, why.clone());
        }
        self.add_substitute_neighbours();
    }

    /// After a death, watches the nearest remaining rank on each side. So the survivors stay
    /// connected, and each is watched, however many ranks die.
    fn add_substitute_neighbours(&mut self) {
        let has_deaths = matches!(self.flooded.keys().next(), Some(Topic::Death(_)));
        if !has_deaths || self.leaving {
            return;
        }
        let rank = self.rank;
        let size = self.size;
        let mut ring = (1..size).map(|step| (rank + step) % size).filter(|r| !self.is_cut_off(*r));
        for nearest in [ring.next(), ring.next_back()].into_iter().flatten() {
            self.substitute_neighbours.insert(nearest);
            self.add_peer(nearest);
            self.dirty_peers.insert(nearest);
        }
    }

    fn handle_message(&mut self, sender: u32, message: Message) {
        match message {
            Message::Direct { channel, bytes } => {
                if self.accept_sender(channel, sender) {
                    if self.handler(channel).is_none() {
                        self.early_messages.push_back((channel, sender, bytes.clone()));
                    }
                    self.deliver(channel, Event::Message { from: sender, bytes });
                }
            }
            Message::Agreement { channel, message: inner } => {
                if self.accept_sender(channel, sender) {
                    self.with_agreement(channel, |agreement| agreement.receive(sender, inner));
                }
            }
            Message::Closed { channel } => {
                self.with_agreement(channel, |agreement| agreement.mark_non_voting(sender));
                self.deliver_gone(channel, sender, Gone::Left);
                self.note_abandoned(channel, sender);
            }
            Message::LeftOut { channel, rank, ref why } => {
                if rank < self.size && self.flood(Topic::LeftOut(channel, rank), &message, sender) {
                    self.with_agreement(channel, |agreement| {
                        agreement.mark_absent(rank, || why.clone())
                    });
                }
            }
            Message::Announcement { channel, from, number, ref bytes } => {
                let is_new = from < self.size
                    && from != self.rank
                    && self.seen_announcements.entry(from).or_default().insert(number);
                if is_new && self.flood(Topic::Announcement(channel), &message, sender) {
                    self.deliver(channel, Event::Announcement { from, bytes: bytes.clone() });
                }
            }
            Message::Died { rank, ref how } => {
                if rank < self.size && self.flood(Topic::Death(rank), &message, sender) {
                    self.mark_gone(rank, Gone::Died(how.clone()));
                }
            }
            Message::Goodbye => {
                self.note_ended(sender);
                self.mark_gone(sender, Gone::Left);
            }
            Message::ProofRequest { rank } => {
                let is_new =
                    rank < self.size && self.flood(Topic::ProofRequest(rank), &message, sender);
                if is_new && self.has_ended(rank) {
                    self.note_ended(rank);
                }
            }
            Message::Ended { rank } => {
                // Do not mark the rank gone here, since its last messages may still be unread. This
                // rank's `PeerTask` for it does that, after reading its connection to the end.
                if rank < self.size && self.flood(Topic::Ended(rank), &message, sender) {
                    self.note_ended(rank);
                }
            }
        }
    }

    /// Forwards `message` to every peer but `source` if it is the first on its topic. Returns
    /// whether it was.
    fn flood(&mut self, topic: Topic, message: &Message, source: u32) -> bool {
        if self.flooded.contains_key(&topic) {
            return false;
        }
        for peer in Vec::from_iter(self.peers.keys().copied().filter(|peer| *peer != source)) {
            self.queue(peer, message.clone());
        }
        self.flooded.insert(topic, message.clone());
        if !matches!(topic, Topic::Death(_) | Topic::ProofRequest(_) | Topic::Ended(_)) {
            self.expiring.push_back(topic);
        }
        if self.expiring.len() > FLOODED_KEPT + self.size as usize {
            self.expiring.pop_front().and_then(|oldest| self.flooded.remove(&oldest));
        }
        true
    }

    /// A new peer first gets all flooded messages, so it too hears of a failure before a goodbye.
    fn add_peer(&mut self, rank: u32) {
        if !self.peers.contains_key(&rank) {
            let flooded = self.flooded.values().cloned();
            let unacknowledged =
                VecDeque::from_iter(flooded.chain(self.leaving.then_some(Message::Goodbye)));
            let backlog = unacknowledged.iter().map(Message::memory_size).sum();
            self.peers.insert(rank, Peer { unacknowledged, backlog, ..Peer::default() });
            self.dirty_peers.insert(rank);
        }
    }

    fn queue(&mut self, to: u32, message: Message) {
        if !self.leaving && !self.is_cut_off(to) {
            self.add_peer(to);
            self.dirty_peers.insert(to);
            let peer = self.peers.entry(to).or_default();
            peer.backlog += message.memory_size();
            if matches!(message, Message::LeftOut { rank, .. } if rank == to) {
                peer.left_out_notices_end =
                    peer.acknowledged + peer.unacknowledged.len() as u64 + 1;
            }
            peer.unacknowledged.push_back(message);
            if peer.backlog > MAX_BACKLOG {
                let how = format!(
                    "it left {} MiB of control messages from rank {} unread",
                    MAX_BACKLOG >> 20,
                    self.rank
                );
                self.mark_gone(to, Gone::Died(how.clone()));
                self.handle_message(self.rank, Message::Died { rank: to, how });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unacknowledged_messages_are_bounded() {
        let mut state = State::new(0, 2);
        (0..1000).for_each(|_| state.send(0, 1, vec![0; 64 << 10]));
        assert_eq!(state.gone_reason(1), None);
        (0..100).for_each(|_| state.send(0, 1, vec![0; 64 << 10]));
        let how = "it left 64 MiB of control messages from rank 0 unread".into();
        assert_eq!(state.gone_reason(1), Some(&Gone::Died(how)));
        assert!(state.is_flushed());
    }

    #[test]
    fn old_announcements_are_forgotten_and_deaths_are_not() {
        let mut state = State::new(0, 2);
        state.declare_dead(1, String::new());
        (0..1000).for_each(|channel| state.announce(channel, Vec::new()));
        assert_eq!(state.flooded.len(), 1 + FLOODED_KEPT + 2);
        assert!(matches!(state.status_frame(1), Frame::DeclaredDead(_)));
    }

    #[test]
    fn messages_are_kept_only_for_the_latest_channels_that_their_senders_have_closed() {
        let mut state = State::new(0, 3);
        state.handle_message(2, Message::Direct { channel: 2, bytes: vec![1] });
        for channel in 1..=1000 {
            state.handle_message(1, Message::Direct { channel, bytes: vec![1] });
            state.handle_message(1, Message::Closed { channel });
        }
        let is_held = [1, 2, 744, 745, 1000].map(|channel| state.channels.contains_key(&channel));
        assert_eq!(is_held, [false, true, false, true, true]);
    }

    #[test]
    fn a_forgotten_announcement_that_comes_by_another_route_is_not_flooded_again() {
        let mut state = State::new(0, 4);
        for sender in [1, 2] {
            for channel in 0..1000 {
                let announcement =
                    Message::Announcement { channel, from: 1, number: channel + 1, bytes: vec![] };
                state.receive(sender, Frame::Message(channel, announcement));
            }
        }
        assert_eq!(state.peers[&3].unacknowledged.len(), 1000);
    }
}
