//! One rank's protocol after start-up: mail, notices, deaths and goodbyes. No sockets or clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Event, Gone, Inbox, roster};

/// What travels on a connection between two ranks.
#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// How many messages have arrived. It also opens a connection and serves as the heartbeat.
    Ack(u64),
    /// A message and its number. It is sent again on each new connection until acknowledged.
    Message(u64, Message),
    /// The job has declared the receiver dead, for this reason.
    Expelled(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Message {
    Mail { channel: u64, bytes: Vec<u8> },
    Closed { channel: u64 },
    Notice { channel: u64, from: u32, bytes: Vec<u8> },
    Died { rank: u32, how: String },
    Goodbye,
}

/// What a flooded message is about. Only the first on each topic counts.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Death(u32),
    Notice(u64),
}

/// A rank that this one has, or wants, a connection with.
#[derive(Default)]
struct Peer {
    unacknowledged: VecDeque<Message>,
    acknowledged: u64,
    received: u64,
    met: bool,
}

#[derive(Default)]
struct Mailbox {
    /// Absent only while channel 0 waits to be opened, with its events in `held`.
    inbox: Option<Arc<dyn Inbox>>,
    held: Vec<Event>,
    correspondents: BTreeSet<u32>,
}

#[derive(Default)]
pub(crate) struct State {
    rank: u32,
    size: u32,
    peers: BTreeMap<u32, Peer>,
    gone: BTreeMap<u32, Gone>,
    news: BTreeMap<Topic, Message>,
    mailboxes: BTreeMap<u64, Mailbox>,
    leaving: bool,
    /// Events for the driver to deliver, each with its channel.
    pub(crate) events: VecDeque<(u64, Event)>,
    /// Peers whose links the driver must start or wake.
    pub(crate) stirred: BTreeSet<u32>,
}

/// What the rank's owner asks for.
impl State {
    pub(crate) fn new(rank: u32, size: u32) -> State {
        let mut state = State { rank, size, ..State::default() };
        state.mailboxes.insert(0, Mailbox::default());
        roster::neighbours(rank, size).into_iter().for_each(|peer| state.befriend(peer));
        state
    }

    /// Returns the inbox that this displaces, to be dropped outside any lock.
    pub(crate) fn open(&mut self, channel: u64, inbox: Arc<dyn Inbox>) -> Option<Arc<dyn Inbox>> {
        let mut known = Vec::new();
        if !self.mailboxes.contains_key(&channel) {
            if let Some(Message::Notice { from, bytes, .. }) =
                self.news.get(&Topic::Notice(channel))
            {
                known.push(Event::Notice { from: *from, bytes: bytes.clone() });
            }
            let mut gone = Vec::from_iter(self.gone.clone());
            // A death may be why the others left, so it comes first.
            gone.sort_by_key(|(_, why)| *why == Gone::Closed);
            known.extend(gone.into_iter().map(|(rank, why)| Event::Gone { rank, why }));
        }
        let mailbox = self.mailboxes.entry(channel).or_default();
        known.append(&mut mailbox.held);
        self.events.extend(known.into_iter().map(|event| (channel, event)));
        mailbox.inbox.replace(inbox)
    }

    /// Returns the channel's inbox, to be dropped outside any lock.
    pub(crate) fn close(&mut self, channel: u64) -> Option<Arc<dyn Inbox>> {
        let mailbox = self.mailboxes.remove(&channel)?;
        for peer in mailbox.correspondents {
            self.queue(peer, Message::Closed { channel });
        }
        mailbox.inbox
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

    pub(crate) fn announce(&mut self, channel: u64, bytes: Vec<u8>) {
        let notice = Message::Notice { channel, from: self.rank, bytes };
        self.flood(Topic::Notice(channel), &notice, self.rank);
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
                while peer.acknowledged < count && peer.unacknowledged.pop_front().is_some() {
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
            Frame::Message(..) => {}
            Frame::Expelled(how) => {
                self.part(self.rank, Gone::Died(how));
                self.stirred.extend(self.peers.keys());
            }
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
            peer.unacknowledged = VecDeque::new();
            self.stirred.insert(rank);
        }
        for channel in Vec::from_iter(self.mailboxes.keys().copied()) {
            self.post(channel, Event::Gone { rank, why: why.clone() });
        }
        self.gone.insert(rank, why);
    }

    fn act_on(&mut self, sender: u32, message: Message) {
        match message {
            Message::Mail { channel, bytes } => match self.mailboxes.get_mut(&channel) {
                Some(mailbox) => {
                    mailbox.correspondents.insert(sender);
                    self.post(channel, Event::Mail { from: sender, bytes });
                }
                None => self.queue(sender, Message::Closed { channel }),
            },
            Message::Closed { channel } => {
                self.post(channel, Event::Gone { rank: sender, why: Gone::Closed });
            }
            Message::Notice { channel, from, ref bytes } => {
                if from < self.size && self.flood(Topic::Notice(channel), &message, sender) {
                    self.post(channel, Event::Notice { from, bytes: bytes.clone() });
                }
            }
            Message::Died { rank, ref how } => {
                if rank < self.size && self.flood(Topic::Death(rank), &message, sender) {
                    self.part(rank, Gone::Died(how.clone()));
                }
            }
            Message::Goodbye => self.part(sender, Gone::Closed),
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
        true
    }

    /// A new peer first gets all the news, so it too hears of a failure before of a leaving.
    fn befriend(&mut self, rank: u32) {
        if !self.peers.contains_key(&rank) {
            let news = self.news.values().cloned();
            let unacknowledged = news.chain(self.leaving.then_some(Message::Goodbye)).collect();
            self.peers.insert(rank, Peer { unacknowledged, ..Peer::default() });
            self.stirred.insert(rank);
        }
    }

    fn queue(&mut self, to: u32, message: Message) {
        if !self.leaving && !self.is_cut_off(to) {
            self.befriend(to);
            self.peers.entry(to).or_default().unacknowledged.push_back(message);
            self.stirred.insert(to);
        }
    }

    fn post(&mut self, channel: u64, event: Event) {
        match self.mailboxes.get_mut(&channel) {
            Some(Mailbox { inbox: None, held, .. }) => held.push(event),
            Some(_) => self.events.push_back((channel, event)),
            None => {}
        }
    }
}
