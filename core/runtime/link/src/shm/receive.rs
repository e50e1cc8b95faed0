//! The receiving half of a link through shared memory: finding each payload where it lies.

use oxccl_abi::{Handle, P2pBox, RegionBox};
use oxccl_os::check_memory;

use super::{Gift, Loan, ShmLink, carriage, segment::SLOT_PAYLOAD};
use crate::{
    Bytes, Commons, Fault, Head, RawBuf,
    cpu::{self, Uncached},
    frame::{self, Header, Label},
    memory::{BLOCK, check_mapping},
};

/// The most of a peer's allocations that stay mapped.
const MAPPINGS_KEPT: usize = 128;

/// The most that is copied at a time, so that one poll stays short.
const LONGEST_COPY: usize = 1 << 20;

/// The most of a private buffer that is fetched at a time for a reduction, to stay in the cache.
const FETCH: usize = 64 << 10;

/// The frame that is being consumed.
#[derive(Clone, Copy)]
struct Current {
    label: Label,
    carriage: u8,
    /// Bytes not yet consumed.
    left: usize,
    /// The next of them, where they can be read: fewer only of a private payload.
    at_hand: RawBuf,
}

#[derive(Default)]
pub(super) struct Receiver {
    current: Option<Current>,
    /// For a private payload: its handle, and the offset of what is not yet fetched.
    private: Option<(Handle, usize)>,
    fetched: Option<Bytes>,
    /// The slice that holds the frame, if it is a gift.
    gift: Option<Gift>,
    /// Most recently used last.
    mappings: Vec<(Handle, RegionBox)>,
}

impl Receiver {
    /// The block that a private payload is fetched into.
    fn block(&mut self, commons: &mut Commons) -> Result<RawBuf, Fault> {
        let block = self.fetched.take().map_or_else(|| commons.blocks.take(), Ok)?;
        Ok(self.fetched.insert(block).all())
    }
}

/// Maps a peer's allocation, which its frame says has `size` bytes.
#[cold]
fn map(commons: &Commons, handle: &Handle, size: usize) -> Result<RegionBox, Fault> {
    let exhausted = |limit| Fault::exhausted("map a peer's shared buffer", limit);
    let region = p2p(commons)?.map(handle).into_result();
    let region =
        region.map_err(|why| check_mapping(size).map_or_else(exhausted, |()| Fault::new(why)))?;
    check_memory(0).map(|()| region).map_err(exhausted)
}

fn p2p(commons: &Commons) -> Result<&P2pBox, Fault> {
    let p2p = commons.parts.p2p.as_ref().map(|p2p| &p2p.part);
    p2p.ok_or_else(|| Fault::new("a buffer was lent although peer access is off"))
}

impl ShmLink {
    #[inline(always)]
    pub(crate) fn peek(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
        if let Some(current) = &self.receiver.current {
            return Ok(Some(Head { label: current.label, len: current.left }));
        }
        let Some(body) = self.ring.peek() else { return Ok(None) };
        // SAFETY: the frame is published.
        let (header, payload) = (unsafe { body.header() }, body.payload());
        let (label, len) = (header.label(), header.len as usize);
        let in_slot = header.carriage == carriage::SLOT && len <= SLOT_PAYLOAD;
        let at_hand = if in_slot && header.is_from(commons.communicator) {
            payload.first(len)
        } else if self.checks {
            self.verify(commons, header, payload)?
        } else {
            self.locate(commons, &header, payload)?
        };
        let carriage = header.carriage & !carriage::CHECKED;
        let current = Current { label, carriage, left: len, at_hand };
        self.receiver.current = Some(current);
        Ok(Some(Head { label, len }))
    }

    /// All of a payload that matches its checksum.
    #[cold]
    fn verify(
        &mut self,
        commons: &mut Commons,
        header: Header,
        slot: RawBuf,
    ) -> Result<RawBuf, Fault> {
        let len = header.len as usize;
        let plain = Header { carriage: header.carriage ^ carriage::CHECKED, ..header };
        let mut payload = self.locate(commons, &plain, slot)?;
        if payload.size() < len {
            payload = self.receiver.block(commons)?.first(len.min(BLOCK));
            // SAFETY: the block is the link's own.
            unsafe { self.fetch(commons, payload) }?;
        }
        // SAFETY: the frame is published, so its payload and its checksum stay as they are.
        let (bytes, expected) = unsafe {
            (payload.as_slice(), self.inbound.checksum(self.ring.consumed()).read::<u32>())
        };
        if len <= BLOCK && frame::checksum(bytemuck::bytes_of(&header), bytes) == expected {
            return Ok(payload);
        }
        if plain.carriage >= carriage::PRIVATE {
            self.check_loan()?;
        }
        Err(Fault::corrupted(&self.plugin, len))
    }

    /// A rank that was stopped may wake long after the owner gave up and reused the buffer.
    fn check_loan(&self) -> Result<(), Fault> {
        let given_up = || Fault::new("the sender gave the call up while its buffer was being read");
        self.theirs.still_lends().then_some(()).ok_or_else(given_up)
    }

    /// Checks that what has been read of the frame being viewed was still the sender's to give.
    pub fn confirm_viewed(&self) -> Result<(), Fault> {
        match &self.receiver.current {
            Some(current) if current.carriage >= carriage::PRIVATE => self.check_loan(),
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn end_loan(&mut self, commons: &mut Commons) -> Result<(), Fault> {
        self.check_loan()?;
        commons.blocks.give_back(self.receiver.fetched.take());
        Ok(())
    }

    /// As much of a payload as can be read where it lies, given what is in its `slot`.
    fn locate(
        &mut self,
        commons: &Commons,
        header: &Header,
        slot: RawBuf,
    ) -> Result<RawBuf, Fault> {
        // SAFETY: the frame is published, so its slot stays as it is.
        let Loan { offset, handle, size } = unsafe { slot.read() };
        let len = header.len as usize;
        let payload = match header.carriage {
            _ if !header.is_from(commons.communicator) => None,
            carriage::SLOT => slot.get(0, len),
            carriage::SIDE => self.inbound.side().get(offset, len),
            carriage::POOL => self.theirs.slice(offset).and_then(|slice| slice.get(0, len)),
            carriage::GIFT => {
                self.receiver.gift = Some(Gift(offset));
                self.gift_address(Gift(offset)).and_then(|slice| slice.get(0, len))
            }
            carriage::MAPPED => {
                let region = self.mapping(commons, Handle(handle), size)?;
                RawBuf::new(region.address(), region.size()).get(offset, len)
            }
            carriage::PRIVATE => {
                self.receiver.private = Some((Handle(handle), offset));
                Some(RawBuf::EMPTY)
            }
            _ => None,
        };
        payload.ok_or_else(|| Fault::new("a frame in shared memory is malformed"))
    }

    fn mapping(
        &mut self,
        commons: &Commons,
        handle: Handle,
        size: usize,
    ) -> Result<&RegionBox, Fault> {
        let mappings = &mut self.receiver.mappings;
        if let Some(known) = mappings.iter().rposition(|mapping| mapping.0 == handle) {
            mappings[known..].rotate_left(1);
        } else {
            let region = map(commons, &handle, size)?;
            if mappings.len() == MAPPINGS_KEPT {
                mappings.remove(0);
            }
            mappings.push((handle, region));
        }
        Ok(&mappings[mappings.len() - 1].1)
    }

    /// Takes the gift that holds the frame being viewed, if that is all unconsumed and has `len`
    /// bytes.
    pub(super) fn take_viewed_gift(&mut self, len: usize) -> Option<Gift> {
        let (current, slice) = (self.receiver.current?, self.gift_address(self.receiver.gift?)?);
        self.receiver
            .gift
            .take_if(|_| current.left == len && current.at_hand.start() == slice.start())
    }

    #[inline]
    fn current(&mut self) -> &mut Current {
        self.receiver.current.as_mut().expect("a frame was peeked")
    }

    /// Fills `target` with the next bytes of a private payload.
    ///
    /// # Safety
    /// `target` must be valid, and otherwise unused.
    unsafe fn fetch(&mut self, commons: &Commons, target: RawBuf) -> Result<(), Fault> {
        let (handle, offset) = self.receiver.private.as_mut().expect("the payload is private");
        // SAFETY: the caller promises that the target is valid.
        let read = unsafe { p2p(commons)?.read(handle, *offset, target.start(), target.size()) };
        read.into_result().map_err(Fault::new)?;
        *offset += target.size();
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn view(&mut self, commons: &mut Commons, granule: usize) -> Result<RawBuf, Fault> {
        let Current { left, at_hand, .. } = *self.current();
        if at_hand.size() == 0 && left > 0 {
            let block = self.receiver.block(commons)?.first(left.min(FETCH - FETCH % granule));
            // SAFETY: the block is the link's own.
            unsafe { self.fetch(commons, block) }?;
            self.current().at_hand = block;
        }
        Ok(self.current().at_hand)
    }

    /// If `UNCACHED`, it writes the target past the cache where it can.
    ///
    /// # Safety
    /// As for [`Link::read`](crate::Link::read).
    #[inline(always)]
    pub unsafe fn read<const UNCACHED: bool>(
        &mut self,
        commons: &mut Commons,
        target: RawBuf,
    ) -> Result<usize, Fault> {
        commons.devices.require_host(target, &self.plugin)?;
        let Current { left, at_hand, .. } = *self.current();
        let len = if at_hand.size() == 0 { left } else { at_hand.size() }.min(LONGEST_COPY);
        if at_hand.size() < len {
            // SAFETY: the caller promises that the target is valid.
            unsafe { self.fetch(commons, target.first(len)) }?;
            self.current().at_hand = target.first(len);
        } else {
            // SAFETY: as above, and `peek` checked that the payload lies in mapped memory.
            unsafe { target.copy_with(at_hand.first(len), UNCACHED.then(|| Uncached).as_ref()) };
        }
        self.consume(commons, len)?;
        Ok(len)
    }

    #[inline(always)]
    pub(crate) fn consume(&mut self, commons: &mut Commons, len: usize) -> Result<(), Fault> {
        let current = self.current();
        current.at_hand = current.at_hand.skip(len);
        current.left -= len;
        commons.moves += 1;
        if current.left > 0 {
            return Ok(());
        }
        if current.carriage == carriage::GIFT {
            self.gifts.extend(self.receiver.gift.take());
        } else if current.carriage >= carriage::PRIVATE {
            self.end_loan(commons)?;
        }
        self.receiver.current = None;
        self.ring.consume();
        // An answer is likely, and the peer is not yet polling for it. If this core has the slot's
        // line by then, the line crosses between the cores once and not twice.
        cpu::claim(self.ring.vacant());
        self.theirs.wake();
        Ok(())
    }
}
