//! The receiving half of a link through shared memory: finding each payload where it lies.

use std::{ptr, slice};

use oxccl_abi::{Handle, P2pBox, RegionBox};
use oxccl_limits::check_memory;

use super::{
    Gift, Loan, ShmLink, carriage,
    segment::{SIDE_BYTES, SLICE, SLOT_PAYLOAD},
};
use crate::{
    cpu::{self, Uncached},
    frame::{self, Header, Label},
    link::{Bytes, Commons, Fault, Head, check_mapping, memory::BLOCK},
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
    /// Where the next of them are, and how many are there: fewer only of a private payload.
    address: *const u8,
    at_hand: usize,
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
    fn block(&mut self, commons: &mut Commons) -> Result<*mut u8, Fault> {
        let block = self.fetched.take().map_or_else(|| commons.blocks.take(), Ok)?;
        Ok(self.fetched.insert(block).at(0))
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
    pub(in crate::link) fn peek(&mut self, commons: &mut Commons) -> Result<Option<Head>, Fault> {
        if let Some(current) = &self.receiver.current {
            return Ok(Some(Head { label: current.label, len: current.left }));
        }
        let Some(body) = self.ring.peek() else { return Ok(None) };
        // SAFETY: the frame is published.
        let (header, payload) = (unsafe { body.header() }, body.payload().cast_const());
        let (label, len) = (header.label(), header.len as usize);
        let in_slot = header.carriage == carriage::SLOT && len <= SLOT_PAYLOAD;
        let (address, at_hand) = if in_slot && header.is_from(commons.communicator) {
            (payload, len)
        } else if self.checks {
            (self.verify(commons, header, payload)?, len)
        } else {
            self.locate(commons, &header, payload)?
        };
        let carriage = header.carriage & !carriage::CHECKED;
        let current = Current { label, carriage, left: len, address, at_hand };
        self.receiver.current = Some(current);
        Ok(Some(Head { label, len }))
    }

    /// Where all of a payload can be read that matches its checksum.
    #[cold]
    fn verify(
        &mut self,
        commons: &mut Commons,
        header: Header,
        slot: *const u8,
    ) -> Result<*const u8, Fault> {
        let len = header.len as usize;
        let plain = Header { carriage: header.carriage ^ carriage::CHECKED, ..header };
        let (mut address, at_hand) = self.locate(commons, &plain, slot)?;
        if at_hand < len {
            let block = self.receiver.block(commons)?;
            // SAFETY: the block has room.
            unsafe { self.fetch(commons, block, len.min(BLOCK)) }?;
            address = block;
        }
        // SAFETY: that much of the payload is there, and the frame is published.
        let (payload, expected) = unsafe {
            let payload = slice::from_raw_parts(address, len.min(BLOCK));
            (payload, self.inbound.checksum(self.ring.consumed()).read())
        };
        if len <= BLOCK && frame::checksum(bytemuck::bytes_of(&header), payload) == expected {
            return Ok(address);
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
    pub(crate) fn confirm_viewed(&self) -> Result<(), Fault> {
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

    /// Where a payload is, given what is in its `slot`, and how much of it can be read there.
    fn locate(
        &mut self,
        commons: &Commons,
        header: &Header,
        slot: *const u8,
    ) -> Result<(*const u8, usize), Fault> {
        // SAFETY: the frame is published, so its slot stays as it is; any bytes make a `Loan`.
        let Loan { offset, handle, size } = unsafe { slot.cast::<Loan>().read_unaligned() };
        let len = header.len as usize;
        let fits = |room: usize| offset.checked_add(len).is_some_and(|end| end <= room);
        let address = match header.carriage {
            _ if !header.is_from(commons.communicator) => None,
            carriage::SLOT => (len <= SLOT_PAYLOAD).then_some(slot.cast_mut()),
            carriage::SIDE => fits(SIDE_BYTES).then(|| self.inbound.side(offset)),
            carriage::POOL => self.theirs.slice(offset).filter(|_| len <= SLICE),
            carriage::GIFT => {
                self.receiver.gift = Some(Gift(offset));
                self.gift_address(Gift(offset)).filter(|_| len <= SLICE)
            }
            carriage::MAPPED => {
                let region = self.mapping(commons, Handle(handle), size)?;
                fits(region.size()).then(|| region.address().wrapping_add(offset))
            }
            carriage::PRIVATE => {
                self.receiver.private = Some((Handle(handle), offset));
                return Ok((ptr::dangling(), 0));
            }
            _ => None,
        };
        Ok((address.ok_or_else(|| Fault::new("a frame in shared memory is malformed"))?, len))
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
        let (current, start) = (self.receiver.current?, self.gift_address(self.receiver.gift?)?);
        self.receiver.gift.take_if(|_| current.left == len && current.address == start)
    }

    #[inline]
    fn current(&mut self) -> &mut Current {
        self.receiver.current.as_mut().expect("a frame was peeked")
    }

    /// Copies the next `len` bytes of a private payload.
    ///
    /// # Safety
    /// `target` must have room for them.
    unsafe fn fetch(
        &mut self,
        commons: &Commons,
        target: *mut u8,
        len: usize,
    ) -> Result<(), Fault> {
        let (handle, offset) = self.receiver.private.as_mut().expect("the payload is private");
        // SAFETY: the caller's promise.
        unsafe { p2p(commons)?.read(handle, *offset, target, len) }
            .into_result()
            .map_err(Fault::new)?;
        *offset += len;
        Ok(())
    }

    #[inline(always)]
    pub(in crate::link) fn view(
        &mut self,
        commons: &mut Commons,
        granule: usize,
    ) -> Result<(*const u8, usize), Fault> {
        let Current { left, at_hand, .. } = *self.current();
        if at_hand == 0 && left > 0 {
            let len = left.min(FETCH - FETCH % granule);
            let block = self.receiver.block(commons)?;
            // SAFETY: a block is larger than `FETCH`.
            unsafe { self.fetch(commons, block, len) }?;
            (self.current().address, self.current().at_hand) = (block, len);
        }
        Ok((self.current().address, self.current().at_hand))
    }

    /// If `UNCACHED`, it writes the target past the cache where it can.
    ///
    /// # Safety
    /// As for [`Link::read`](crate::link::Link::read).
    #[inline(always)]
    pub(crate) unsafe fn read<const UNCACHED: bool>(
        &mut self,
        commons: &mut Commons,
        target: *mut u8,
    ) -> Result<usize, Fault> {
        commons.devices.require_host(target, &self.plugin)?;
        let Current { left, at_hand, address, .. } = *self.current();
        let len = if at_hand == 0 { left } else { at_hand }.min(LONGEST_COPY);
        if at_hand < len {
            // SAFETY: the caller promises room for the rest of the frame.
            unsafe { self.fetch(commons, target, len) }?;
            self.current().at_hand = len;
        } else {
            // SAFETY: as above, and `peek` checked that the payload lies in mapped memory.
            unsafe {
                match UNCACHED {
                    true => Uncached.copy(target, address, len),
                    false => oxccl_reduce::copy(target, address, len),
                }
            }
        }
        self.consume(commons, len)?;
        Ok(len)
    }

    #[inline(always)]
    pub(in crate::link) fn consume(
        &mut self,
        commons: &mut Commons,
        len: usize,
    ) -> Result<(), Fault> {
        let current = self.current();
        current.address = current.address.wrapping_add(len);
        current.at_hand -= len;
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
