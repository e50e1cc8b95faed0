//! Multiplexes the frames of many substreams onto one link, and demultiplexes them at the other
//! end.
//!
//! A substream's frames keep their own match information. A *select* frame goes before them
//! whenever the link's last frame was another substream's. A *credit* frame returns room to a
//! sender.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use oxccl_abi::Protocol;

use super::{SharedLinksQueue, buffers::Buffers, control::SharedLinkMsg, credit::Substream};
use crate::{
    CommInfo, Completion, Connector, FrameInfo, LinkClass, LinkContext, LinkError, LinkReport,
    MatchInfo, OobChannel, Outgoing, RawBuf, SendPattern, encode,
    frame::{MAX_COPIED, fit_granules},
    links::{Broken, QueuedFrame, SubstreamId, cost},
};

/// The kinds of frame that the link itself uses. The lowest bit is the substream's class, and the
/// `sequence` is its communicator. A credit has its total in the `signature`.
const SELECT: u64 = 0x80;
const CREDIT: u64 = 0x82;

fn control_match_info(kind: u64, id: SubstreamId, signature: u64) -> MatchInfo {
    MatchInfo { kind: kind | id.class as u64, sequence: id.communicator, signature }
}

/// The state of the link to one peer.
#[derive(Default)]
pub(super) struct MuxPeer {
    /// The substream that was last selected, in each direction.
    outbound: Option<SubstreamId>,
    inbound: Option<SubstreamId>,
    /// The frame that is being read, and how many of its bytes have come.
    arriving: Option<(QueuedFrame, usize)>,
    /// Credits that found no room on the link.
    pub(super) credits: VecDeque<MatchInfo>,
    /// Whether the last send found no room on the link. `full_since` is when that was first seen.
    pub(super) is_full: bool,
    pub(super) full_since: Option<Instant>,
    /// Whether the peer has been asked to drain the link, and has not answered.
    pub(super) is_asked_to_drain: bool,
    pub(super) broken: Option<String>,
}

pub(super) struct Mux {
    /// First, so that the links are dropped before the buffers that they may be filling.
    pub(super) context: LinkContext,
    pub(super) connector: Connector,
    pub(super) queue: Arc<SharedLinksQueue>,
    /// By the index of their link.
    pub(super) peers: Vec<MuxPeer>,
    /// The ranks that have left or died.
    pub(super) gone: BTreeSet<usize>,
    /// The indices of links whose peers have died, each with when `poll` first saw that.
    pub(super) dying: BTreeMap<usize, Option<Instant>>,
    /// A substream is here from its first frame, even if this rank has yet to make its
    /// communicator.
    pub(super) substreams: BTreeMap<SubstreamId, Substream>,
    /// Communicators that have failed or are being destroyed.
    pub(super) stopped: BTreeSet<u64>,
    buffers: Buffers,

    pub(super) total_cost: u64,
    pub(super) next_service: Option<Instant>,
    /// Whether some link is full or has credits waiting, and so needs polling.
    pub(super) has_backlog: bool,
    /// Whether the waker has been called for the current work.
    pub(super) is_scheduled: bool,
    /// Whether a thread may be asleep until the links move.
    pub(super) has_sleeper: bool,
    pub(super) is_closed: bool,
}

impl Mux {
    pub(super) fn new(
        comm: CommInfo,
        oob: Box<dyn OobChannel>,
        queue: Arc<SharedLinksQueue>,
    ) -> Self {
        Self {
            context: LinkContext::new(comm, oob, |message| {
                encode(&SharedLinkMsg::Connect(message))
            }),
            connector: Connector::default(),
            queue,
            peers: Vec::new(),
            gone: BTreeSet::new(),
            dying: BTreeMap::new(),
            substreams: BTreeMap::new(),
            stopped: BTreeSet::new(),
            buffers: Buffers::default(),

            total_cost: 0,
            next_service: None,
            has_backlog: false,
            is_scheduled: false,
            has_sleeper: false,
            is_closed: false,
        }
    }

    /// The index of the link to `peer`, which starts connecting if it is new.
    pub(super) fn link_to(&mut self, peer: usize) -> usize {
        let index = self.context.links.get_or_add(peer, LinkClass::Collective);
        if index >= self.peers.len() {
            self.peers.resize_with(index + 1, MuxPeer::default);
            if let Err((peer, error)) = self.connector.start(&mut self.context) {
                self.break_link(peer, error);
            }
        }
        index
    }

    /// Runs `work` on a link unless it is broken, and breaks the link if the work fails.
    pub(super) fn on_link<T>(
        &mut self,
        index: usize,
        work: impl FnOnce(&mut Self) -> Result<T, LinkError>,
    ) -> Result<T, Broken> {
        if self.peers[index].broken.is_none() {
            match work(self) {
                Ok(answer) => return Ok(answer),
                Err(error) => self.break_link(self.context.links.entries[index].peer, error),
            }
        }
        Err(Broken(self.peers[index].broken.clone().unwrap_or_default()))
    }

    /// # Safety
    /// The bytes must be valid.
    pub(super) unsafe fn send(
        &mut self,
        id: SubstreamId,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, Broken> {
        let index = self.link_to(id.peer);
        let len = fit_granules(outgoing.bytes.size(), MAX_COPIED, outgoing.granule);
        self.on_link(index, |mux| {
            // Credit arrives among the peer's frames, so receive before giving up.
            if !mux.substreams.entry(id).or_default().has_credit(len) {
                mux.receive(index, None)?;
                if !mux.substreams[&id].has_credit(len) {
                    return Ok(None);
                }
            }
            mux.context.links.replenish_pool();
            if mux.peers[index].outbound != Some(id) {
                if !mux.send_control(index, control_match_info(SELECT, id, 0), true)? {
                    return mux.receive(index, None).map(|()| None);
                }
                mux.peers[index].outbound = Some(id);
            }
            let flow = SendPattern::MustCopy { more_follows: false };
            let outgoing = Outgoing {
                bytes: outgoing.bytes.first(len),
                pattern: flow,
                protocol: Protocol::SIMPLE,
                ..*outgoing
            };
            // SAFETY: the caller promises that the bytes are valid.
            let Some(sent) = (unsafe { mux.send_frame(index, &outgoing) })? else {
                return mux.receive(index, None).map(|()| None);
            };
            let substream = mux.substreams.entry(id).or_default();
            substream.note_sent(sent);
            let network = mux.context.links.get(index).0.as_net();
            substream.link_position = network.map_or(0, |link| link.frames_sent());
            mux.total_cost += cost(sent);
            Ok(Some(sent))
        })
    }

    /// # Safety
    /// The bytes must be valid, and the flow [`SendPattern::MustCopy`].
    unsafe fn send_frame(
        &mut self,
        index: usize,
        outgoing: &Outgoing,
    ) -> Result<Option<usize>, LinkError> {
        let (link, resources) = self.context.links.get(index);
        // SAFETY: the link copies the bytes before it returns, so no completion is needed.
        let sent = unsafe { link.send(resources, outgoing, &mut Completion::default()) }?;
        let peer = &mut self.peers[index];
        peer.is_full = sent.is_none() && link.is_connected();
        peer.full_since.take_if(|_| sent.is_some());
        self.has_backlog |= peer.is_full;
        Ok(sent)
    }

    /// Sends a frame with no payload, unless there is no room.
    fn send_control(
        &mut self,
        index: usize,
        match_info: MatchInfo,
        more_follows: bool,
    ) -> Result<bool, LinkError> {
        let outgoing =
            Outgoing::new(match_info, RawBuf::EMPTY, SendPattern::MustCopy { more_follows });
        // SAFETY: there are no bytes.
        Ok(unsafe { self.send_frame(index, &outgoing) }?.is_some())
    }

    pub(super) fn send_credits(&mut self, index: usize) -> Result<(), LinkError> {
        while let Some(&credit) = self.peers[index].credits.front() {
            if !self.send_control(index, credit, false)? {
                self.has_backlog = true;
                break;
            }
            self.peers[index].credits.pop_front();
        }
        Ok(())
    }

    pub(super) fn take(&mut self, id: SubstreamId) -> Result<Option<QueuedFrame>, Broken> {
        let pop = |mux: &mut Self| mux.buffers.pop(&mut mux.substreams.get_mut(&id)?.frames);
        if let Some(frame) = pop(self) {
            return Ok(Some(frame));
        }
        let index = self.link_to(id.peer);
        self.on_link(index, |mux| mux.receive(index, Some(id)).map(|()| pop(mux)))
    }

    pub(super) fn release(&mut self, id: SubstreamId, frame: QueuedFrame) {
        let total =
            self.substreams.get_mut(&id).and_then(|substream| substream.note_released(frame.len));
        self.buffers.give_back(frame.buffer);
        if let Some(total) = total.filter(|_| !self.gone.contains(&id.peer)) {
            let index = self.link_to(id.peer);
            // The substream learns of a broken link when it next needs the link.
            _ = self.on_link(index, |mux| {
                mux.peers[index].credits.push_back(control_match_info(CREDIT, id, total));
                // Receive first: sending to a peer that has exited closes the connections, which
                // discards any unread frames.
                if mux.context.links.get(index).0.as_net().is_some() {
                    mux.receive(index, None)?;
                }
                mux.send_credits(index)
            });
        }
    }

    /// Moves the frames that have arrived on a link into their substreams, until one is for
    /// `wanted`.
    pub(super) fn receive(
        &mut self,
        index: usize,
        wanted: Option<SubstreamId>,
    ) -> Result<(), LinkError> {
        let rank = self.context.links.entries[index].peer;
        loop {
            let (link, resources) = self.context.links.get(index);
            let peer = &mut self.peers[index];
            let Some(FrameInfo { match_info, len }) = link.peek(resources)? else { return Ok(()) };

            // The link's own frames have no payload.
            if match_info.kind >= SELECT && len == 0 {
                link.view(resources, 1)?;
                link.consume(resources, 0)?;
                let class = LinkClass::ALL[match_info.kind as usize & 1];
                let id = SubstreamId { communicator: match_info.sequence, peer: rank, class };
                if match_info.kind & !1 == SELECT {
                    peer.inbound = Some(id);
                } else if let Some(substream) = self.substreams.get_mut(&id) {
                    substream.credit(match_info.signature);
                }
                continue;
            }

            // Any other frame is read into a buffer of its own, which may take several polls.
            let id = peer.inbound.filter(|_| len <= MAX_COPIED).ok_or_else(malformed)?;
            let (frame, filled) = match &mut peer.arriving {
                Some(arriving) => arriving,
                none => none
                    .insert((QueuedFrame { match_info, len, buffer: self.buffers.take(len)? }, 0)),
            };
            if *filled + len != frame.len {
                return Err(malformed());
            }
            // SAFETY: the buffer stays in `arriving` until it is full, and otherwise outlives the
            // link.
            let read = unsafe { link.read(resources, frame.bytes().skip(*filled)) }?;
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

    /// Queues a frame in its substream, or drops it if the communicator has ended on this rank.
    fn enqueue(&mut self, id: SubstreamId, frame: QueuedFrame) -> Result<(), LinkError> {
        if !self.substreams.contains_key(&id)
            && (self.stopped.contains(&id.communicator)
                || self.context.oob.has_closed(id.communicator))
        {
            self.buffers.give_back(frame.buffer);
            return Ok(());
        }
        let substream = self.substreams.entry(id).or_default();
        if !substream.note_arrived(frame.len) {
            return Err(LinkError::new(
                "more frames arrived on the shared link than the sender had credit for",
            ));
        }
        self.buffers.push(&mut substream.frames, frame);
        Ok(())
    }

    pub(super) fn stop(&mut self, communicator: u64) {
        self.substreams.extract_if(SubstreamId::all_of(communicator), |_, _| true).for_each(drop);
        self.stopped.insert(communicator);
    }

    pub(super) fn report(&mut self, id: SubstreamId, report: &mut LinkReport) {
        let Some(index) = self.context.links.find(id.peer, LinkClass::Collective) else { return };
        let link = self.context.links.get(index).0;
        // A substream that waits for its first frame has no entry yet.
        let Some(substream) = self.substreams.get(&id) else {
            report.stall = report.stall.take().or_else(|| link.as_net()?.stall());
            return;
        };
        // The link's own figures cover all its substreams, so keep none of them.
        let own = report.sent;
        link.report(report);
        report.sent = own;
        match link.as_net() {
            Some(_) => report.sent.network += substream.bytes_sent,
            None => report.sent.staged += substream.bytes_sent,
        }
    }
}

fn malformed() -> LinkError {
    LinkError::new("a frame on the shared link is malformed")
}
