//! The receiving half of a link over a `Net`: one train at a time, and of it only whole frames.

use std::{collections::VecDeque, mem};

use bytemuck::Zeroable;
use oxccl_abi::{MemoryKind, NetBuffer};

use super::{
    HEAD_AT, NetLink, Tried, Way, Wires,
    format::{LARGEST_HEAD, NetHeader, WANTS_ACK},
    host,
};
use crate::{Bytes, Commons, Fault, Head, RawBuf};

/// How many payloads are posted at once on a wire that gains by it: straight into place, and into
/// blocks.
const AHEAD_IN_PLACE: usize = 8;
const AHEAD_IN_BLOCKS: usize = 4;

/// A frame whose payload has a place.
struct Piece {
    /// Its bytes that are not yet consumed.
    bytes: RawBuf,
    /// Holds a payload that is to be viewed.
    block: Option<Bytes>,
}

pub(super) struct Receiver {
    /// How many frames have wholly arrived.
    pub(super) whole: u64,
    /// The header of the latest train.
    head: NetHeader,
    /// The train's frames that have places, of which the first `arrived` are whole.
    pieces: VecDeque<Piece>,
    arrived: usize,
    /// Bytes of the train that wait until a step says where they should go.
    unplaced: usize,
    /// Whether a receive is posted for the next header.
    is_listening: bool,
    pipelines: bool,
    /// Whether a call has asked for a frame in vain, and none has come, on these connections.
    is_starved: bool,
    whole_at_resume: u64,
}

impl Receiver {
    pub(super) fn new(origin: u64) -> Self {
        Self {
            whole: origin,
            head: NetHeader::zeroed(),
            pieces: VecDeque::with_capacity(1),
            arrived: 0,
            unplaced: 0,
            is_listening: false,
            pipelines: false,
            is_starved: false,
            whole_at_resume: origin,
        }
    }

    fn has_train(&self) -> bool {
        !self.pieces.is_empty() || self.unplaced > 0
    }

    /// Whether it is waiting for the network, and not for a step.
    pub(super) fn is_ready(&self) -> bool {
        self.arrived == 0 && (self.unplaced == 0 || !self.pieces.is_empty())
    }

    /// With the connection gone, a frame that was on its way will come again from its start.
    pub(super) fn rewind(&mut self, commons: &mut Commons) {
        (self.unplaced, self.is_listening) = (0, false);
        self.pieces.drain(self.arrived..).for_each(|piece| commons.blocks.give_back(piece.block));
    }

    /// Starts on new connections, and says whether the last kept back a frame of the `sent`.
    pub(super) fn resume(&mut self, pipelines: bool, sent: u64) -> bool {
        self.pipelines = pipelines;
        self.pieces.reserve(if pipelines { AHEAD_IN_PLACE } else { 0 });
        let is_stuck = mem::replace(&mut self.whole_at_resume, self.whole) == self.whole;
        mem::take(&mut self.is_starved) && is_stuck && self.whole < sent
    }

    /// Bytes of the train that have places and are not yet consumed.
    fn placed(&self) -> usize {
        self.pieces.iter().map(|piece| piece.bytes.size()).sum()
    }

    /// The place of the next payload, if it is time to post for it. `target` is that of the train's
    /// first byte that is not consumed.
    fn place(
        &mut self,
        commons: &mut Commons,
        target: Option<RawBuf>,
    ) -> Result<Option<Piece>, Fault> {
        let depth = match target {
            _ if !self.pipelines => 1,
            Some(_) => AHEAD_IN_PLACE,
            None => AHEAD_IN_BLOCKS,
        };
        if self.unplaced == 0 || self.pieces.len() >= depth {
            return Ok(None);
        }
        let len = self.unplaced.min(self.head.header.len as usize);
        let (bytes, block) = match target {
            Some(target) => (target.part(self.placed(), len), None),
            None => {
                let block = match self.pieces.is_empty() {
                    true => Some(commons.blocks.take()?),
                    false => commons.blocks.take_if_plenty()?,
                };
                let Some(block) = block else { return Ok(None) };
                (block.all().first(len), Some(block))
            }
        };
        self.unplaced -= len;
        Ok(Some(Piece { bytes, block }))
    }
}

impl NetLink {
    /// Whether a frame has begun to arrive, and is not yet consumed.
    pub(crate) fn has_train(&self) -> bool {
        self.receiver.has_train()
    }

    /// Whether the next frame has wholly arrived.
    pub fn has_whole_frame(&self) -> bool {
        self.receiver.arrived > 0
    }

    /// Posts for the next header, once that is the next message and its place is free.
    pub(super) fn expect_header(&mut self, wires: &mut Wires) -> Tried<()> {
        let receiver = &mut self.receiver;
        let holds_payload = !receiver.pieces.is_empty() && !receiver.head.is_separate();
        if receiver.unplaced > 0 || holds_payload || mem::replace(&mut receiver.is_listening, true)
        {
            return Ok(());
        }
        let buffer = host(self.own(HEAD_AT, LARGEST_HEAD));
        // SAFETY: nothing else uses these bytes of the link's own.
        unsafe { wires.frames(Way::In).post(buffer, Way::In) }
    }

    /// Takes in the next header, if it is due and has come.
    pub(super) fn listen(&mut self, commons: &mut Commons) -> Result<(), Fault> {
        if self.receiver.has_train() {
            return Ok(());
        }
        let arrived = self.attempt(commons, |_, wires, _| wires.frames(Way::In).poll_receive());
        let Some(size) = arrived.flatten() else { return Ok(()) };
        let message = self.own(HEAD_AT, size.min(LARGEST_HEAD));
        // SAFETY: the receive has completed, and the bytes are the link's own.
        let bytes = unsafe { message.as_slice() };
        let head = NetHeader::parse(bytes, commons.communicator, self.receiver.whole)
            .ok_or_else(|| Fault::new(format!("network {} damaged a frame", self.plugin)))?;
        (self.receiver.head, self.receiver.is_listening) = (head, false);
        commons.moves += 1;
        // With checksums on, nothing in a header is acted on until they have been compared.
        if !commons.parts.checksum {
            self.acknowledge(commons, head.received);
        }
        if head.is_separate() {
            self.receiver.unplaced = head.train_len();
            return Ok(());
        }
        let bytes = message.part(size_of::<NetHeader>(), head.train_len());
        self.receiver.pieces.push_back(Piece { bytes, block: None });
        self.arrive(commons, bytes.size())
    }

    /// Counts the next piece as whole, now that `size` bytes have come for it.
    fn arrive(&mut self, commons: &mut Commons, size: usize) -> Result<(), Fault> {
        let (head, piece) = (self.receiver.head, &self.receiver.pieces[self.receiver.arrived]);
        if size != piece.bytes.size() {
            return Err(Fault::new(format!("network {} cut a payload short", self.plugin)));
        }
        if commons.parts.checksum {
            // SAFETY: the payload has come, and with checksums on no link takes device memory.
            let payload = unsafe { piece.bytes.as_slice() };
            if head.checksum != head.checksum_with(payload) {
                return Err(Fault::corrupted(&self.plugin, piece.bytes.size()));
            }
            self.acknowledge(commons, head.received);
        }
        let receiver = &mut self.receiver;
        receiver.arrived += 1;
        receiver.whole += 1;
        commons.moves += 1;
        let is_last = receiver.unplaced == 0 && receiver.arrived == receiver.pieces.len();
        if is_last && head.header.carriage & WANTS_ACK != 0 {
            self.acks.is_owed = true;
            self.attempt(commons, Self::send_ack);
        }
        Ok(())
    }

    fn starve(&mut self) {
        self.is_awaited = true;
        self.receiver.is_starved |= self.wires.is_some() || self.broken.is_some();
    }

    pub(crate) fn peek(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
        self.listen(commons)?;
        if !self.receiver.has_train() {
            self.starve();
            return Ok(None);
        }
        // A damaged label would pass for another call's, so it waits for its payload's checksum.
        if commons.parts.checksum && self.view(commons)?.is_none() {
            return Ok(None);
        }
        let receiver = &self.receiver;
        let len = receiver.placed() + receiver.unplaced;
        Ok(Some(Head { label: receiver.head.header.label(), len }))
    }

    /// Moves the train's payloads along, to `target` or else into blocks, and returns what is left
    /// of the first, once it is whole.
    ///
    /// # Safety
    /// As for [`Link::read`](crate::Link::read), if there is a target.
    unsafe fn fetch(
        &mut self,
        commons: &mut Commons,
        target: Option<RawBuf>,
    ) -> Result<Option<RawBuf>, Fault> {
        if self.receiver.unplaced > 0 {
            let kind = target.map_or(MemoryKind::HOST, |target| commons.devices.kind_at(target));
            self.check_device(kind != MemoryKind::HOST)?;
            // Having no block is this rank's fault, which new connections would not mend.
            let placed = self.attempt(commons, |link, wires, commons| {
                loop {
                    let piece = match link.receiver.place(commons, target) {
                        Ok(Some(piece)) => piece,
                        Ok(None) => return link.expect_header(wires).map(Ok),
                        Err(fault) => return Ok(Err(fault)),
                    };
                    let buffer = NetBuffer { kind, ..host(piece.bytes) };
                    link.receiver.pieces.push_back(piece);
                    // SAFETY: the caller's promise, or a block that the piece keeps.
                    unsafe { wires.frames(Way::In).post(buffer, Way::In) }?;
                }
            });
            placed.transpose()?;
        }
        if self.receiver.arrived == 0 && !self.receiver.pieces.is_empty() {
            let size = self.attempt(commons, |_, wires, _| wires.frames(Way::In).poll_receive());
            size.flatten().map_or(Ok(()), |size| self.arrive(commons, size))?;
        }
        if self.receiver.arrived == 0 {
            self.starve();
            return Ok(None);
        }
        Ok(self.receiver.pieces.front().map(|piece| piece.bytes))
    }

    pub(crate) fn view(&mut self, commons: &mut Commons) -> Result<Option<RawBuf>, Fault> {
        // SAFETY: there is no target.
        unsafe { self.fetch(commons, None) }
    }

    /// # Safety
    /// As for [`Link::read`](crate::Link::read).
    pub(crate) unsafe fn read(
        &mut self,
        commons: &mut Commons,
        target: RawBuf,
    ) -> Result<Option<usize>, Fault> {
        // SAFETY: the caller's promise.
        let Some(source) = unsafe { self.fetch(commons, Some(target)) }? else {
            return Ok(None);
        };
        if source.start() != target.start() {
            commons.devices.require_host(target, &self.plugin)?;
            // SAFETY: the frame is the link's own, and the caller promises that the target is valid.
            unsafe { target.copy_from(source) };
        }
        self.consume(commons, source.size());
        Ok(Some(source.size()))
    }

    pub(crate) fn consume(&mut self, commons: &mut Commons, len: usize) {
        let receiver = &mut self.receiver;
        let Some(piece) = receiver.pieces.front_mut() else { return };
        piece.bytes = piece.bytes.skip(len);
        commons.moves += 1;
        if let Some(spent) = receiver.pieces.pop_front_if(|piece| piece.bytes.size() == 0) {
            receiver.arrived -= 1;
            commons.blocks.give_back(spent.block);
            self.attempt(commons, |link, wires, _| link.expect_header(wires));
        }
    }
}
