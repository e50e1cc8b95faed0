//! One rank's protocol after start-up: mail, notices, deaths and goodbyes. No sockets or clock.

mod channels;
mod closed;
mod seen;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use self::{channels::Mailbox, closed::UsedIds, seen::SeenNumbers};
use crate::{
    Event, Gone,
    message::{Frame, Message, START_UP_CHANNEL, Topic},
    roster,
    visit::Query,
};

/// How much news of channels is kept, beyond one item for each rank.
const NEWS_KEPT: usize = 256;
/// A rank that lets more than this pile up unacknowledged is given up for dead.
const MAX_BACKLOG: usize = 64 << 20;

/// A rank that this one has, or wants, a connection with.
#[derive(Default)]
struct Peer {
    unacknowledged: VecDeque<Message>,
    /// What `unacknowledged` weighs.
    backlog: usize,
    acknowledged: u64,
    received: u64,
    met: bool,
    /// How many messages it must acknowledge to know of every agreement that has left it out.
    excluded_until: u64,
}

#[derive(Default)]
pub(crate) struct State {
    rank: u32,
    size: u32,
    peers: BTreeMap<u32, Peer>,
    gone: BTreeMap<u32, Gone>,
    /// Ranks that are proved to have left the job or to have ended. Others that are gone may live.
    ended: BTreeSet<u32>,
    news: BTreeMap<Topic, Message>,
    /// The topics of `news` that are about channels, oldest first.
    passing: VecDeque<Topic>,
    /// How many notices this rank has announced.
    announced: u64,
    /// The numbers of each rank's notices. Without them, a burst of more than `NEWS_KEPT` notices
    /// could be flooded round the job for ever.
    seen_notices: BTreeMap<u32, SeenNumbers>,
    /// Ranks that are watched in place of neighbours that have died.
    adopted: BTreeSet<u32>,
    mailboxes: BTreeMap<u64, Mailbox>,
    used_ids: UsedIds,
    /// Channels that others wrote to and closed before this rank reserved them, oldest first.
    abandoned: VecDeque<u64>,
    leaving: bool,
    /// Events for the driver to deliver, each with its channel.
    pub(crate) events: VecDeque<(u64, Event)>,
    /// Copies of the mail for channels that are not open yet, each with its channel and sender.
    pub(crate) early_mail: VecDeque<(u64, u32, Vec<u8>)>,
    /// Peers whose links the driver must start or wake.
    pub(crate) stirred: BTreeSet<u32>,
    /// Visits for the driver to make, each behind its rank.
    pub(crate) errands: VecDeque<(u32, Query)>,
}

/// What the rank's owner asks for.
impl State {
    pub(crate) fn new(rank: u32, size: u32) -> State {
        let mut state = State { rank, size, ..State::default() };
        // What comes on these during start-up counts, even if its sender leaves at once.
        [0, START_UP_CHANNEL].into_iter().for_each(|channel| state.reserve(channel));
        roster::neighbours(rank, size).into_iter().for_each(|peer| state.befriend(peer));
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

    pub(crate) fn fate(&self, rank: u32) -> Option<&Gone> {
        self.gone.get(&rank)
    }

    /// The neighbours that have neither been heard from nor given up.
    pub(crate) fn unmet_neighbours(&self) -> Vec<u32> {
        let neighbours = roster::neighbours(self.rank, self.size).into_iter();
        neighbours.filter(|peer| !self.has_met(*peer) && !self.is_cut_off(*peer)).collect()
    }
}

/// What links ask and report.
impl State {
    pub(crate) fn is_cut_off(&self, peer: u32) -> bool {
        self.gone.contains_key(&peer) || self.gone.contains_key(&self.rank)
    }

    /// Whether `peer` has ever spoken to this rank, and so owes it a goodbye.
    pub(crate) fn has_met(&self, peer: u32) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.met)
    }

    pub(crate) fn has_ended(&self, peer: u32) -> bool {
        self.ended.contains(&peer)
    }

    /// Whether `peer` has yet to acknowledge that it is left out of some agreement.
    pub(crate) fn is_excluding(&self, peer: u32) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.acknowledged < peer.excluded_until)
    }

    /// Whether most of this rank's neighbours have left, so that the job seems to be ending, and
    /// nobody may be there to answer [`Self::ask_about`].
    pub(crate) fn is_dispersing(&self) -> bool {
        let neighbours = roster::neighbours(self.rank, self.size);
        let left = neighbours.iter().filter(|rank| self.fate(**rank) == Some(&Gone::Closed));
        2 * left.count() > neighbours.len()
    }

    /// Asks the whole job for proof that `rank` has ended.
    pub(crate) fn ask_about(&mut self, rank: u32) {
        self.act_on(self.rank, Message::Refused { rank });
    }

    /// Takes it as proved that `rank` has ended. The proof is flooded only if the job has heard of
    /// trouble with that rank, so that a job that ends in good order floods nothing.
    pub(crate) fn note_ended(&mut self, rank: u32) {
        let is_news = self.ended.insert(rank);
        if [Topic::Death(rank), Topic::Refused(rank)].iter().any(|t| self.news.contains_key(t)) {
            self.flood(Topic::Ended(rank), &Message::Ended { rank }, self.rank);
        }
        if is_news {
            for channel in Vec::from_iter(self.mailboxes.keys().copied()) {
                self.in_council(channel, |council| council.discount(rank));
            }
        }
    }

    pub(crate) fn has_adopted(&self, peer: u32) -> bool {
        self.adopted.contains(&peer)
    }

    pub(crate) fn meet(&mut self, peer: u32) {
        self.befriend(peer);
        self.peers.entry(peer).or_default().met = true;
    }

    /// The frame that tells `peer` where it stands with this rank.
    pub(crate) fn standing(&self, peer: u32) -> Frame {
        match self.news.get(&Topic::Death(peer)) {
            Some(Message::Died { how, .. }) => Frame::Expelled(how.clone()),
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
        self.meet(from);
        let peer = self.peers.entry(from).or_default();
        match frame {
            Frame::Ack(count) => {
                while peer.acknowledged < count
                    && let Some(message) = peer.unacknowledged.pop_front()
                {
                    peer.backlog -= message.weight();
                    peer.acknowledged += 1;
                }
                if self.leaving && peer.unacknowledged.is_empty() {
                    self.part(from, Gone::Closed);
                }
            }
            Frame::Message(number, message) if number == peer.received => {
                peer.received += 1;
                self.act_on(from, message);
            }
            Frame::Message(..)
            | Frame::Ping
            | Frame::Lifeline(_)
            | Frame::LifelineAccepted { .. } => {}
            Frame::Expelled(how) => self.part(self.rank, Gone::Died(how)),
        }
    }

    /// Declares `rank` dead to the whole job.
    pub(crate) fn declare_dead(&mut self, rank: u32, how: String) {
        if self.leaving {
            // It may just have left too, and its other neighbours will know better.
            self.part(rank, Gone::Closed);
        } else if !self.is_cut_off(rank) {
            self.act_on(self.rank, Message::Died { rank, how });
        }
    }

    /// Gives `rank` up, and tells this rank's channels only. A death overrides a leaving.
    pub(crate) fn part(&mut self, rank: u32, why: Gone) {
        if self.gone.get(&rank).is_some_and(|known| *known != Gone::Closed || why == Gone::Closed) {
            return;
        }
        oxccl_log::info!(BOOTSTRAP | RAS, self.rank as usize, "rank {rank} is gone: {why:?}");
        if let Some(peer) = self.peers.get_mut(&rank) {
            (peer.unacknowledged, peer.backlog) = (VecDeque::new(), 0);
            self.stirred.insert(rank);
        }
        if rank == self.rank {
            self.stirred.extend(self.peers.keys());
        }
        self.gone.insert(rank, why.clone());
        for channel in Vec::from_iter(self.mailboxes.keys().copied()) {
            self.post_gone(channel, rank, why.clone());
        }
        self.close_ranks();
    }

    /// After a death, watches the nearest rank that is left on each side. So the living stay
    /// joined up, and each is watched, however many die.
    fn close_ranks(&mut self) {
        let is_bereaved = matches!(self.news.keys().next(), Some(Topic::Death(_)));
        if !is_bereaved || self.leaving {
            return;
        }
        let (rank, size) = (self.rank, self.size);
        let mut ring = (1..size).map(|step| (rank + step) % size).filter(|r| !self.is_cut_off(*r));
        for nearest in [ring.next(), ring.next_back()].into_iter().flatten() {
            self.adopted.insert(nearest);
            self.befriend(nearest);
            self.stirred.insert(nearest);
        }
    }

    fn act_on(&mut self, sender: u32, message: Message) {
        match message {
            Message::Mail { channel, bytes } => {
                if self.admit(channel, sender) {
                    if self.inbox(channel).is_none() {
                        self.early_mail.push_back((channel, sender, bytes.clone()));
                    }
                    self.post(channel, Event::Mail { from: sender, bytes });
                }
            }
            Message::Council { channel, letter } => {
                if self.admit(channel, sender) {
                    self.in_council(channel, |council| council.receive(sender, letter));
                }
            }
            Message::Closed { channel } => {
                self.in_council(channel, |council| council.discount(sender));
                self.post_gone(channel, sender, Gone::Closed);
                self.note_abandoned(channel, sender);
            }
            Message::LeftOut { channel, rank, ref why } => {
                if rank < self.size && self.flood(Topic::LeftOut(channel, rank), &message, sender) {
                    self.in_council(channel, |council| council.lose(rank, || why.clone()));
                }
            }
            Message::Notice { channel, from, number, ref bytes } => {
                let is_new = from < self.size
                    && from != self.rank
                    && self.seen_notices.entry(from).or_default().insert(number);
                if is_new && self.flood(Topic::Notice(channel), &message, sender) {
                    self.post(channel, Event::Notice { from, bytes: bytes.clone() });
                }
            }
            Message::Died { rank, ref how } => {
                if rank < self.size && self.flood(Topic::Death(rank), &message, sender) {
                    self.part(rank, Gone::Died(how.clone()));
                }
            }
            Message::Goodbye => {
                self.note_ended(sender);
                self.part(sender, Gone::Closed);
            }
            Message::Refused { rank } => {
                let is_new = rank < self.size && self.flood(Topic::Refused(rank), &message, sender);
                if is_new && self.has_ended(rank) {
                    self.note_ended(rank);
                }
            }
            Message::Ended { rank } => {
                // This may overtake the rank's last mail, so channels hear of it from its link.
                if rank < self.size && self.flood(Topic::Ended(rank), &message, sender) {
                    self.note_ended(rank);
                }
            }
        }
    }

    /// Passes `message` to every peer but `source` if it is the first on its topic, and says so.
    fn flood(&mut self, topic: Topic, message: &Message, source: u32) -> bool {
        if self.news.contains_key(&topic) {
            return false;
        }
        for peer in Vec::from_iter(self.peers.keys().copied().filter(|peer| *peer != source)) {
            self.queue(peer, message.clone());
        }
        self.news.insert(topic, message.clone());
        if !matches!(topic, Topic::Death(_) | Topic::Refused(_) | Topic::Ended(_)) {
            self.passing.push_back(topic);
        }
        if self.passing.len() > NEWS_KEPT + self.size as usize {
            self.passing.pop_front().and_then(|oldest| self.news.remove(&oldest));
        }
        true
    }

    /// A new peer first gets all the news, so it too hears of a failure before of a leaving.
    fn befriend(&mut self, rank: u32) {
        if !self.peers.contains_key(&rank) {
            let news = self.news.values().cloned();
            let unacknowledged =
                VecDeque::from_iter(news.chain(self.leaving.then_some(Message::Goodbye)));
            let backlog = unacknowledged.iter().map(Message::weight).sum();
            self.peers.insert(rank, Peer { unacknowledged, backlog, ..Peer::default() });
            self.stirred.insert(rank);
        }
    }

    fn queue(&mut self, to: u32, message: Message) {
        if !self.leaving && !self.is_cut_off(to) {
            self.befriend(to);
            self.stirred.insert(to);
            let peer = self.peers.entry(to).or_default();
            peer.backlog += message.weight();
            if matches!(message, Message::LeftOut { rank, .. } if rank == to) {
                peer.excluded_until = peer.acknowledged + peer.unacknowledged.len() as u64 + 1;
            }
            peer.unacknowledged.push_back(message);
            if peer.backlog > MAX_BACKLOG {
                let how = format!(
                    "it left {} MiB of mail from rank {} unread",
                    MAX_BACKLOG >> 20,
                    self.rank
                );
                self.part(to, Gone::Died(how.clone()));
                self.act_on(self.rank, Message::Died { rank: to, how });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mail_that_is_never_acknowledged_is_bounded() {
        let mut state = State::new(0, 2);
        (0..1000).for_each(|_| state.send(0, 1, vec![0; 64 << 10]));
        assert_eq!(state.fate(1), None);
        (0..100).for_each(|_| state.send(0, 1, vec![0; 64 << 10]));
        let how = "it left 64 MiB of mail from rank 0 unread".into();
        assert_eq!(state.fate(1), Some(&Gone::Died(how)));
        assert!(state.is_flushed());
    }

    #[test]
    fn old_notices_are_forgotten_and_deaths_are_not() {
        let mut state = State::new(0, 2);
        state.declare_dead(1, String::new());
        (0..1000).for_each(|channel| state.announce(channel, Vec::new()));
        assert_eq!(state.news.len(), 1 + NEWS_KEPT + 2);
        assert!(matches!(state.standing(1), Frame::Expelled(_)));
    }

    #[test]
    fn mail_is_kept_only_for_the_latest_channels_that_their_senders_have_closed() {
        let mut state = State::new(0, 3);
        state.act_on(2, Message::Mail { channel: 2, bytes: vec![1] });
        for channel in 1..=1000 {
            state.act_on(1, Message::Mail { channel, bytes: vec![1] });
            state.act_on(1, Message::Closed { channel });
        }
        let is_held = [1, 2, 744, 745, 1000].map(|channel| state.mailboxes.contains_key(&channel));
        assert_eq!(is_held, [false, true, false, true, true]);
    }

    #[test]
    fn a_forgotten_notice_that_comes_by_another_route_is_not_flooded_again() {
        let mut state = State::new(0, 4);
        for sender in [1, 2] {
            for channel in 0..1000 {
                let notice =
                    Message::Notice { channel, from: 1, number: channel + 1, bytes: vec![] };
                state.receive(sender, Frame::Message(channel, notice));
            }
        }
        assert_eq!(state.peers[&3].unacknowledged.len(), 1000);
    }
}
