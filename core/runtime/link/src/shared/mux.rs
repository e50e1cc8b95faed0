//! Puts the frames of many streams onto one link, and sorts them again at its other end.
//!
//! A stream's frames travel with their own labels. A *select* frame goes before them whenever the
//! link's last frame was another stream's, and a *credit* frame returns room to a sender.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use oxccl_abi::Protocol;

use super::{LinksMailbox, buffers::Buffers, credit::Stream, mail::Letter};
use crate::{
    Connector, Context, Courier, Due, Fault, Flow, Head, Label, Lane, LinkReport, Outgoing, RawBuf,
    Setup, encode,
    frame::{LARGEST_COPIED, fitting},
    links::{Broken, Frame, StreamId, cost},
};

/// Purposes of the frames that the link itself uses. The lowest bit is the stream's lane, and the
/// label's sequence is its communicator. A credit has its total as the signature.
const SELECT: u64 = 0x80;
const CREDIT: u64 = 0x82;

fn control_label(purpose: u64, id: StreamId, signature: u64) -> Label {
    Label { purpose: purpose | id.lane as u64, sequence: id.communicator, signature }
}

/// The state of the link to one peer.
#[derive(Default)]
pub(super) struct Peer {
    /// The stream that was last selected, in each direction.
    outbound: Option<StreamId>,
    inbound: Option<StreamId>,
    /// The frame that is being read, and how many of its bytes have come.
    arriving: Option<(Frame, usize)>,
    /// Credits that found no room on the link.
    pub(super) credits: VecDeque<Label>,
    /// Whether the last send found no room on the link, and since when that is known.
    pub(super) is_full: bool,
    pub(super) full_since: Option<Instant>,
    /// Whether the peer has been asked to take in its frames, and has not answered.
    pub(super) is_asked_to_drain: bool,
    pub(super) broken: Option<String>,
}

pub(super) struct Mux {
    /// First, so that the links are dropped before the buffers that they may be filling.
    pub(super) context: Context,
    pub(super) connector: Connector,
    pub(super) mailbox: Arc<LinksMailbox>,
    /// By the index of their link.
    pub(super) peers: Vec<Peer>,
    /// The ranks that have left or died.
    pub(super) gone: BTreeSet<usize>,
    /// The indices of links whose peers have died, each with when that was first seen in `tend`.
    pub(super) dying: BTreeMap<usize, Option<Instant>>,
    /// A stream is here from its first frame, even if this rank has yet to make its communicator.
    pub(super) streams: BTreeMap<StreamId, Stream>,
    /// Communicators that have failed or are being destroyed.
    pub(super) stopped: BTreeSet<u64>,
    buffers: Buffers,

    pub(super) total_cost: u64,
    pub(super) next_service: Option<Instant>,
    /// Whether some link is full or has credits waiting, so that it needs tending.
    pub(super) has_backlog: bool,
    /// Whether the mailbox was woken for the present work.
    pub(super) is_attended: bool,
    /// Whether a thread may be asleep until the links move.
    pub(super) has_sleeper: bool,
    pub(super) is_closed: bool,
}

impl Mux {
    pub(super) fn new(setup: Setup, courier: Box<dyn Courier>, mailbox: Arc<LinksMailbox>) -> Self {
        Self {
            context: Context::new(setup, courier, |letter| encode(&Letter::Connect(letter))),
            connector: Connector::default(),
            mailbox,
            peers: Vec::new(),
            gone: BTreeSet::new(),
            dying: BTreeMap::new(),
            streams: BTreeMap::new(),
            stopped: BTreeSet::new(),
            buffers: Buffers::default(),

            total_cost: 0,
            next_service: None,
            has_backlog: false,
            is_attended: false,
            has_sleeper: false,
            is_closed: false,
        }
    }

    /// The index of the link to `peer`, which is begun if it is new.
    pub(super) fn link_to(&mut self, peer: usize) -> usize {
        let index = self.context.links.want(peer, Lane::Collective);
        if index >= self.peers.len() {
            self.peers.resize_with(index + 1, Peer::default);
            if let Err((peer, fault)) = self.connector.start(&mut self.context) {
                self.break_link(peer, fault);
            }
        }
        index
    }

    /// Does `work` on a link unless it is broken, and breaks the link if the work fails.
    pub(super) fn on_link<T>(
        &mut self,
        index: usize,
        work: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Broken> {
        if self.peers[index].broken.is_none() {
            match work(self) {
                Ok(answer) => return Ok(answer),
                Err(fault) => self.break_link(self.context.links.routes[index].peer, fault),
            }
        }
        Err(Broken(self.peers[index].broken.clone().unwrap_or_default()))
    }

    /// # Safety
    /// The bytes must be valid.
    pub(super) unsafe fn send(
        &mut self,
        id: StreamId,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, Broken> {
        let index = self.link_to(id.peer);
        let len = fitting(outgoing.bytes.size(), LARGEST_COPIED, outgoing.granule);
        self.on_link(index, |mux| {
            // Credit comes among the peer's frames.
            if !mux.streams.entry(id).or_default().has_credit(len) {
                mux.receive(index, None)?;
                if !mux.streams[&id].has_credit(len) {
                    return Ok(None);
                }
            }
            mux.context.links.replenish_pool();
            if mux.peers[index].outbound != Some(id) {
                if !mux.send_control(index, control_label(SELECT, id, 0), true)? {
                    return mux.receive(index, None).map(|()| None);
                }
                mux.peers[index].outbound = Some(id);
            }
            let flow = Flow::Copied { more_follows: false };
            let outgoing = Outgoing {
                bytes: outgoing.bytes.first(len),
                flow,
                protocol: Protocol::SIMPLE,
                ..*outgoing
            };
            // SAFETY: the caller promises that the bytes are valid.
            let Some(sent) = (unsafe { mux.send_frame(index, &outgoing) })? else {
                return mux.receive(index, None).map(|()| None);
            };
            let stream = mux.streams.entry(id).or_default();
            stream.note_sent(sent);
            let network = mux.context.links.get(index).0.as_net();
            stream.link_position = network.map_or(0, |link| link.frames_sent());
            mux.total_cost += cost(sent);
            Ok(Some(sent))
        })
    }

    /// # Safety
    /// The bytes must be valid, and the flow [`Flow::Copied`].
    unsafe fn send_frame(
        &mut self,
        index: usize,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, Fault> {
        let (link, commons) = self.context.links.get(index);
        // SAFETY: the link copies the bytes before it returns, so nothing is due for them.
        let sent = unsafe { link.send(commons, outgoing, &mut Due::default()) }?;
        let peer = &mut self.peers[index];
        peer.is_full = sent.is_none() && link.is_connected();
        peer.full_since.take_if(|_| sent.is_some());
        self.has_backlog |= peer.is_full;
        Ok(sent)
    }

    /// Sends a frame that is only a label, unless there is no room.
    fn send_control(
        &mut self,
        index: usize,
        label: Label,
        more_follows: bool,
    ) -> Result<bool, Fault> {
        let outgoing = Outgoing::new(label, RawBuf::EMPTY, Flow::Copied { more_follows });
        // SAFETY: there are no bytes.
        Ok(unsafe { self.send_frame(index, &outgoing) }?.is_some())
    }

    pub(super) fn send_credits(&mut self, index: usize) -> Result<(), Fault> {
        while let Some(&credit) = self.peers[index].credits.front() {
            if !self.send_control(index, credit, false)? {
                self.has_backlog = true;
                break;
            }
            self.peers[index].credits.pop_front();
        }
        Ok(())
    }

    pub(super) fn take(&mut self, id: StreamId) -> Result<Option<Frame>, Broken> {
        let pop = |mux: &mut Self| mux.buffers.pop(&mut mux.streams.get_mut(&id)?.frames);
        if let Some(frame) = pop(self) {
            return Ok(Some(frame));
        }
        let index = self.link_to(id.peer);
        self.on_link(index, |mux| mux.receive(index, Some(id)).map(|()| pop(mux)))
    }

    pub(super) fn release(&mut self, id: StreamId, frame: Frame) {
        let total = self.streams.get_mut(&id).and_then(|stream| stream.note_released(frame.len));
        self.buffers.give_back(frame.buffer);
        if let Some(total) = total.filter(|_| !self.gone.contains(&id.peer)) {
            let index = self.link_to(id.peer);
            // The stream learns of a broken link when it next needs the link.
            _ = self.on_link(index, |mux| {
                mux.peers[index].credits.push_back(control_label(CREDIT, id, total));
                mux.send_credits(index)
            });
        }
    }

    /// Moves the frames that have come on a link into their streams, until one is for `wanted`.
    pub(super) fn receive(&mut self, index: usize, wanted: Option<StreamId>) -> Result<(), Fault> {
        let rank = self.context.links.routes[index].peer;
        loop {
            let (link, commons) = self.context.links.get(index);
            let peer = &mut self.peers[index];
            let Some(Head { label, len }) = link.peek(commons)? else { return Ok(()) };

            // The link's own frames have no payload.
            if label.purpose >= SELECT && len == 0 {
                link.view(commons, 1)?;
                link.consume(commons, 0)?;
                let lane = Lane::ALL[label.purpose as usize & 1];
                let id = StreamId { communicator: label.sequence, peer: rank, lane };
                if label.purpose & !1 == SELECT {
                    peer.inbound = Some(id);
                } else if let Some(stream) = self.streams.get_mut(&id) {
                    stream.credit(label.signature);
                }
                continue;
            }

            // Any other frame is read into a buffer of its own, which may take several polls.
            let id = peer.inbound.filter(|_| len <= LARGEST_COPIED).ok_or_else(malformed)?;
            let (frame, filled) = match &mut peer.arriving {
                Some(arriving) => arriving,
                none => none.insert((Frame { label, len, buffer: self.buffers.take(len)? }, 0)),
            };
            if *filled + len != frame.len {
                return Err(malformed());
            }
            // SAFETY: the buffer stays in `arriving` until it is full, and otherwise outlives the link.
            let read = unsafe { link.read(commons, frame.bytes().skip(*filled)) }?;
            let Some(read) = read else { return Ok(()) };
            *filled += read;
            if let Some((frame, _)) = peer.arriving.take_if(|(frame, filled)| *filled == frame.len)
            {
                self.enqueue(id, frame)?;
                if wanted == Some(id) {
                    return Ok(());
                }
            }
        }
    }

    /// Gives a frame to its stream, or drops it if the communicator has ended on this rank.
    fn enqueue(&mut self, id: StreamId, frame: Frame) -> Result<(), Fault> {
        if !self.streams.contains_key(&id)
            && (self.stopped.contains(&id.communicator)
                || self.context.courier.has_closed(id.communicator))
        {
            self.buffers.give_back(frame.buffer);
            return Ok(());
        }
        let stream = self.streams.entry(id).or_default();
        if !stream.note_arrived(frame.len) {
            return Err(Fault::new(
                "more frames came on the shared link than there was credit for",
            ));
        }
        self.buffers.push(&mut stream.frames, frame);
        Ok(())
    }

    pub(super) fn stop(&mut self, communicator: u64) {
        self.streams.extract_if(StreamId::all_of(communicator), |_, _| true).for_each(drop);
        self.stopped.insert(communicator);
    }

    pub(super) fn report(&mut self, id: StreamId, report: &mut LinkReport) {
        let Some(stream) = self.streams.get(&id) else { return };
        let Some(index) = self.context.links.find(id.peer, Lane::Collective) else { return };
        let link = self.context.links.get(index).0;
        // The link's own figures are those of all its streams.
        let own = report.sent;
        link.report(report);
        report.sent = own;
        match link.as_net() {
            Some(_) => report.sent.network += stream.bytes_sent,
            None => report.sent.staged += stream.bytes_sent,
        }
    }
}

fn malformed() -> Fault {
    Fault::new("a frame on the shared link is malformed")
}
