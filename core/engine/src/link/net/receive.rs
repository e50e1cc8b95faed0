//! The receiving half of a link over a `Net`: one frame at a time, passed on only when whole.

use std::{mem, ptr};

use oxccl_abi::BUFFERED_BYTES;

use super::{
    ACK_OUT_AT, ACK_SIZE, HEAD_AT, HEAD_SIZE, NetHeader, NetLink, SEPARATE, Tried, WANTS_ACK, Wires,
};
use crate::{
    frame::Header,
    link::{Bytes, Commons, Fault, Head, memory::BLOCK},
};

#[derive(Clone, Copy, Default)]
enum Stage {
    /// A receive is posted for the next header, if there are connections.
    #[default]
    Listening,
    /// A header has come, and its payload waits until a step says where it should go.
    Announced(Header),
    /// The payload's receive is posted.
    Fetching { header: Header, key: u64 },
    /// The frame is all here, and `left` of its bytes, from `address`, are not yet consumed.
    Whole { header: Header, address: *const u8, left: usize },
}

#[derive(Default)]
pub(super) struct Receiver {
    /// How many frames have wholly arrived.
    pub(super) whole: u64,
    stage: Stage,
    /// Holds the payload of a frame that is to be viewed.
    block: Option<Bytes>,
    /// Whether a connection was lost in the middle of a frame, since the link last resumed.
    pub(super) was_cut_off: bool,
    owes_ack: bool,
    ack_in_flight: bool,
}

impl Receiver {
    pub(super) fn is_listening(&self) -> bool {
        matches!(self.stage, Stage::Listening | Stage::Fetching { .. })
    }

    /// With the connection gone, a frame that was on its way will come again from its start.
    pub(super) fn rewind(&mut self, commons: &mut Commons) {
        (self.owes_ack, self.ack_in_flight) = (false, false);
        self.was_cut_off |= matches!(self.stage, Stage::Announced(_) | Stage::Fetching { .. });
        if !matches!(self.stage, Stage::Whole { .. }) {
            self.stage = Stage::Listening;
            commons.blocks.give_back(self.block.take());
        }
    }
}

impl NetLink {
    pub(crate) fn frames_received(&self) -> u64 {
        self.receiver.whole
    }

    pub(crate) fn has_whole_frame(&self) -> bool {
        matches!(self.receiver.stage, Stage::Whole { .. })
    }

    pub(super) fn expect_frame(&mut self, wires: &mut Wires) -> Tried<()> {
        if !matches!(self.receiver.stage, Stage::Listening) {
            return Ok(());
        }
        let wire = wires.frames_in();
        let buffer = wire.own(self.memory.at(HEAD_AT), HEAD_SIZE);
        // SAFETY: the last frame is consumed, so nothing uses these bytes of the link's own.
        unsafe { wire.post_receive(buffer) }
    }

    pub(in crate::link) fn peek(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
        if matches!(self.receiver.stage, Stage::Listening) {
            let arrived = self.attempt(commons, |_, wires, _| wires.frames_in().poll_receive());
            if let Some(size) = arrived.flatten() {
                self.open(commons, size)?;
            }
        }
        Ok(match self.receiver.stage {
            Stage::Listening => None,
            Stage::Announced(header) | Stage::Fetching { header, .. } => {
                Some(Head { label: header.label(), len: header.len as usize })
            }
            Stage::Whole { header, left, .. } => Some(Head { label: header.label(), len: left }),
        })
    }

    /// Takes in a header that has arrived in a message of `size` bytes.
    fn open(&mut self, commons: &mut Commons, size: usize) -> Result<(), Fault> {
        let start = self.memory.at(HEAD_AT);
        // SAFETY: the receive has completed, the bytes are the link's own, and any make a header.
        let NetHeader { header, received } = unsafe { start.cast::<NetHeader>().read() };
        let (len, separate) = (header.len as usize, header.carriage & SEPARATE != 0);
        let (inside, lens) = if separate { (0, 1..=BLOCK) } else { (len, 0..=BUFFERED_BYTES) };
        let is_next = header.number == Header::number_after(self.receiver.whole);
        let adds_up = lens.contains(&len) && size == size_of::<NetHeader>() + inside;
        if !(header.is_from(commons.communicator) && is_next && adds_up) {
            return Err(Fault::new(format!("network {} delivered a damaged frame", self.plugin)));
        }
        self.acknowledge(commons, received);
        commons.moves += 1;
        if separate {
            self.receiver.stage = Stage::Announced(header);
        } else {
            self.arrive(commons, header, start.wrapping_add(size_of::<NetHeader>()));
        }
        Ok(())
    }

    fn arrive(&mut self, commons: &mut Commons, header: Header, address: *const u8) {
        self.receiver.stage = Stage::Whole { header, address, left: header.len as usize };
        self.receiver.whole += 1;
        self.receiver.owes_ack |= header.carriage & WANTS_ACK != 0;
        if self.receiver.owes_ack {
            self.attempt(commons, Self::send_ack);
        }
    }

    pub(super) fn send_ack(&mut self, wires: &mut Wires, commons: &mut Commons) -> Tried<()> {
        let (receiver, wire) = (&mut self.receiver, wires.acks_out());
        while receiver.ack_in_flight || mem::take(&mut receiver.owes_ack) {
            if !mem::replace(&mut receiver.ack_in_flight, true) {
                let buffer = wire.own(self.memory.at(ACK_OUT_AT), ACK_SIZE);
                // SAFETY: no send is using these bytes of the link's own, and they are not
                // written again until this one completes.
                unsafe {
                    buffer.address.cast::<u64>().write_unaligned(receiver.whole);
                    wire.post_send(buffer)?;
                }
            }
            if wire.poll_send()? == 0 {
                commons.unsettled = true;
                break;
            }
            receiver.ack_in_flight = false;
        }
        Ok(())
    }

    /// Moves a separate payload along to `target`.
    ///
    /// # Safety
    /// `target` must have room for it, and be the same, valid and unused until it is whole.
    unsafe fn fetch(&mut self, commons: &mut Commons, target: *mut u8) -> Result<(), Fault> {
        let arrived = self.attempt(commons, |link, wires, _| {
            let wire = wires.frames_in();
            if let Stage::Announced(header) = link.receiver.stage {
                // SAFETY: the caller's promise.
                let buffer = unsafe { wire.prepare(target, header.len as usize) }?;
                // SAFETY: the caller's promise.
                unsafe { wire.post_receive(buffer) }?;
                link.receiver.stage = Stage::Fetching { header, key: buffer.key };
            }
            let Stage::Fetching { header, key } = link.receiver.stage else { return Ok(None) };
            let Some(size) = wire.poll_receive()? else { return Ok(None) };
            wire.release(key)?;
            Ok(Some((header, size)))
        });
        if let Some((header, size)) = arrived.flatten() {
            if size != header.len as usize {
                return Err(Fault::new(format!("network {} cut a payload short", self.plugin)));
            }
            self.arrive(commons, header, target);
        }
        Ok(())
    }

    pub(in crate::link) fn view(
        &mut self,
        commons: &mut Commons,
    ) -> Result<Option<(*const u8, usize)>, Fault> {
        if matches!(self.receiver.stage, Stage::Announced(_) | Stage::Fetching { .. }) {
            let block = self.receiver.block.get_or_insert_with(|| commons.blocks.take()).at(0);
            // SAFETY: a block holds any payload, and the link keeps this one until it is consumed.
            unsafe { self.fetch(commons, block) }?;
        }
        let Stage::Whole { address, left, .. } = self.receiver.stage else { return Ok(None) };
        Ok(Some((address, left)))
    }

    /// # Safety
    /// As for [`Link::read`](crate::link::Link::read).
    pub(in crate::link) unsafe fn read(
        &mut self,
        commons: &mut Commons,
        target: *mut u8,
    ) -> Result<Option<usize>, Fault> {
        match self.receiver.stage {
            // SAFETY: the frame is the link's own, and the caller promises room for it.
            Stage::Whole { address, left, .. } => unsafe { ptr::copy(address, target, left) },
            // SAFETY: the caller's promise.
            _ => unsafe { self.fetch(commons, target) }?,
        }
        let Stage::Whole { left, .. } = self.receiver.stage else { return Ok(None) };
        self.consume(commons, left);
        Ok(Some(left))
    }

    pub(in crate::link) fn consume(&mut self, commons: &mut Commons, len: usize) {
        let Stage::Whole { address, left, .. } = &mut self.receiver.stage else { return };
        *address = address.wrapping_add(len);
        *left -= len;
        commons.moves += 1;
        if *left == 0 {
            commons.blocks.give_back(self.receiver.block.take());
            self.receiver.stage = Stage::Listening;
            self.attempt(commons, |link, wires, _| link.expect_frame(wires));
        }
    }
}
