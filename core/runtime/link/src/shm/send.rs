//! The sending half of a link through shared memory: how each payload travels.

use oxccl_abi::{BUFFERED_BYTES, MIN_DIRECT_READ_BYTES, Protocol};

use super::{
    GIFTS, Gift, Loan, ShmLink, carriage,
    pace::Pace,
    segment::{SIDE_BYTES, SLICE, SLOT_PAYLOAD, SLOTS},
};
use crate::{
    Commons, Due, Fault, Flow, Outgoing, RawBuf, cpu,
    frame::{self, Header, Label, fitting},
    memory::{BLOCK, ByteRing, SLICES},
};

/// The smallest result that is lent from a shared buffer in an exchange. A smaller one would still
/// be in the peer's cache when the next call writes it, which costs more than a copy.
const RESULTS_MAPPED_FROM: usize = 4 << 20;

/// The most bytes that one frame lends.
const LARGEST_LOAN: usize = 1 << 30;

/// The most slices of the pool that one link holds.
const SLICES_PER_LINK: usize = 16;

/// What a frame holds until the peer has consumed it.
#[derive(Clone, Copy, Default)]
struct Held {
    side: u64,
    slice: Option<u16>,
}

pub(super) struct Sender {
    side: ByteRing,
    slices: usize,
    /// The slices of this rank's pool that it has given to the link.
    given: Vec<u16>,
    held: [Held; SLOTS],
    pace: Pace,
}

impl Sender {
    pub(super) fn new(origin: u64) -> Self {
        Self {
            side: ByteRing::new(SIDE_BYTES, origin),
            slices: 0,
            given: Vec::with_capacity(GIFTS),
            held: [Held::default(); SLOTS],
            pace: Pace::default(),
        }
    }
}

impl ShmLink {
    /// Frees what consumed frames held. This reads a line that the peer writes, so it is done only
    /// when something is needed.
    pub(crate) fn reclaim(&mut self, commons: &mut Commons) {
        let sender = &mut self.sender;
        for frame in self.ring.look() {
            let held = sender.held[frame as usize % SLOTS];
            sender.side.release(held.side);
            sender.slices -= usize::from(held.slice.is_some());
            commons.pool.0.extend(held.slice);
        }
    }

    /// Returns the link's slices to the pool, and clears its port for a later link. Both ranks must
    /// have consumed every frame, and must send no more.
    pub(crate) fn release(mut self, commons: &mut Commons) {
        self.reclaim(commons);
        commons.pool.0.append(&mut self.sender.given);
        // SAFETY: the peer has nothing left to write in the port, and the link ends here.
        unsafe { self.inbound.ring().cast_mut().write_bytes(0, 1) };
    }

    pub(crate) fn has_met(&mut self, commons: &mut Commons, due: Due) -> bool {
        if self.ring.taken() < due.taken {
            self.reclaim(commons);
        }
        self.ring.taken() >= due.taken
    }

    #[inline]
    fn has_room(&mut self, commons: &mut Commons) -> bool {
        if !self.ring.has_room() {
            self.reclaim(commons);
        }
        self.ring.has_room()
    }

    /// # Safety
    /// As for [`Link::send`](crate::Link::send).
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        commons: &mut Commons,
        outgoing: &Outgoing,
        due: &mut Due,
    ) -> Result<Option<usize>, Fault> {
        if !self.has_room(commons) {
            return Ok(None);
        }
        let Outgoing { bytes, granule, .. } = *outgoing;
        let len = bytes.size();
        if len > BUFFERED_BYTES {
            commons.devices.require_host(bytes, &self.plugin)?;
        }
        let len = match outgoing.protocol {
            Protocol::LL => fitting(len, SLOT_PAYLOAD, granule),
            Protocol::LL128 => fitting(len, BUFFERED_BYTES, granule),
            _ => len,
        };
        if len <= SLOT_PAYLOAD {
            // SAFETY: the slot is free, and the caller vouches for the source.
            unsafe { self.ring.vacant().payload().copy_from(bytes.first(len)) };
            self.traffic.staged += len as u64;
            return Ok(Some(self.publish(commons, outgoing, carriage::SLOT, len, None)));
        }
        if len > BUFFERED_BYTES
            && !matches!(outgoing.flow, Flow::Copied { .. })
            && let Some(len) = self.lend(commons, outgoing)?
        {
            due.taken = self.ring.sent();
            return Ok(Some(len));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { self.stage(commons, &Outgoing { bytes: bytes.first(len), ..*outgoing }) })
    }

    /// Lends the bytes where they lie, if the peer can get at them and that is the faster way.
    fn lend(&mut self, commons: &mut Commons, outgoing: &Outgoing) -> Result<Option<usize>, Fault> {
        let Some(p2p) = &commons.parts.p2p else { return Ok(None) };
        let address = outgoing.bytes.start().expose_provenance();
        // A frame is checked whole before any of it is used.
        let len = fitting(
            outgoing.bytes.size(),
            if self.checks { BLOCK } else { LARGEST_LOAN },
            outgoing.granule,
        );
        let Outgoing { whole, flow, is_result, .. } = *outgoing;
        let reads =
            flow == Flow::Fetched && whole >= MIN_DIRECT_READ_BYTES || !self.mine.has_pool();
        let results_from =
            if flow == Flow::Exchange { RESULTS_MAPPED_FROM } else { MIN_DIRECT_READ_BYTES };
        let maps = reads || !is_result || whole >= results_from;
        let (carriage, (handle, offset, size)) = if self.access.map
            && maps
            && let Some(found) =
                commons.allocations.find(commons.parts.allocations, &p2p.name, address, len)
        {
            self.traffic.mapped += len as u64;
            (carriage::MAPPED, found)
        } else if self.access.read && reads {
            self.traffic.read += len as u64;
            (
                carriage::PRIVATE,
                (p2p.part.export(address, len).into_result().map_err(Fault::new)?, 0, len),
            )
        } else {
            return Ok(None);
        };
        self.describe(Loan { offset, handle: handle.0, size });
        Ok(Some(self.publish(commons, outgoing, carriage, len, None)))
    }

    /// Copies some of the bytes to a gift, else to the pool or, if they are few or it is empty,
    /// beside the ring.
    ///
    /// # Safety
    /// The bytes must be valid.
    unsafe fn stage(&mut self, commons: &mut Commons, outgoing: &Outgoing) -> Option<usize> {
        let (len, granule) = (outgoing.bytes.size(), outgoing.granule);
        cpu::claim(self.ring.vacant());
        let (mut slice, is_large) = (None, len > BUFFERED_BYTES && self.mine.has_pool());
        let gift = if self.mine.has_pool() { self.gift(commons) } else { None };
        if is_large && gift.is_none() {
            self.reclaim(commons);
            if self.sender.slices == SLICES_PER_LINK {
                return None;
            }
            slice = commons.pool.0.pop();
        }
        let (carriage, place, room) = if let Some(gift) = gift {
            (carriage::GIFT, gift.turned().0, self.gift_address(gift)?)
        } else if let Some(slice) = slice {
            self.sender.slices += 1;
            (carriage::POOL, slice.into(), self.mine.slice(slice.into())?)
        } else {
            let len = fitting(len, BUFFERED_BYTES, granule);
            let offset = self.sender.side.reserve(len).or_else(|| {
                self.reclaim(commons);
                self.sender.side.reserve(len)
            })?;
            (carriage::SIDE, offset, self.outbound.side().part(offset, len))
        };
        let len = fitting(len, room.size(), granule);
        let source = outgoing.bytes.first(len);
        // SAFETY: the room was just reserved, and the caller vouches for the source.
        unsafe {
            match slice.is_some() && outgoing.flow == Flow::OneWay {
                true => self.sender.pace.copy(room, source),
                false => room.copy_from(source),
            }
        }
        self.describe::<usize>(place);
        self.traffic.staged += len as u64;
        Some(self.publish(commons, outgoing, carriage, len, slice))
    }

    /// Where the caller may itself write the next frame, of as many of `len` bytes as fit. It
    /// must then call [`Self::send_vacancy`] before it sends anything else.
    ///
    /// If it `replaces` the next `len` bytes that it views here, byte for byte, the place may be
    /// theirs: those lines are about to be in the nearest cache anyway.
    pub fn vacancy(
        &mut self,
        commons: &mut Commons,
        len: usize,
        granule: usize,
        replaces: bool,
    ) -> Option<RawBuf> {
        // A checksum is of the source, so that it covers the copy too.
        if self.checks || !self.mine.has_pool() || !self.has_room(commons) {
            return None;
        }
        let viewed = if replaces { self.take_viewed_gift(len) } else { None };
        let gift = viewed.or_else(|| self.gift(commons))?;
        self.describe::<usize>(gift.turned().0);
        Some(self.gift_address(gift)?.first(fitting(len, SLICE, granule)))
    }

    /// Sends the `len` bytes that were written at the last [`Self::vacancy`].
    pub fn send_vacancy(&mut self, commons: &mut Commons, label: Label, len: usize) {
        self.traffic.staged += len as u64;
        let header =
            Header::new(commons.communicator, self.ring.sent(), label, carriage::GIFT, len);
        self.post(commons, &header, None);
    }

    /// A slice to send for good: the last that was received, or a new one if the pool has plenty.
    fn gift(&mut self, commons: &mut Commons) -> Option<Gift> {
        self.gifts.pop().or_else(|| {
            let can_spare = self.sender.given.len() < GIFTS && commons.pool.0.len() > SLICES / 2;
            let slice = commons.pool.0.pop_if(|_| can_spare)?;
            self.sender.given.push(slice);
            Some(Gift(slice.into()))
        })
    }

    /// Writes, in the next slot, where its payload is.
    #[inline]
    fn describe<T: bytemuck::Pod>(&mut self, place: T) {
        // SAFETY: the slot was found free.
        unsafe { self.ring.vacant().payload().write(place) }
    }

    #[inline(always)]
    fn publish(
        &mut self,
        commons: &mut Commons,
        outgoing: &Outgoing,
        carriage: u8,
        len: usize,
        slice: Option<u16>,
    ) -> usize {
        let sent = self.ring.sent();
        let mut header = Header::new(commons.communicator, sent, outgoing.label, carriage, len);
        if self.checks {
            header.carriage |= carriage::CHECKED;
            self.seal(header, outgoing.bytes.first(len));
        }
        self.post(commons, &header, slice);
        len
    }

    #[inline(always)]
    fn post(&mut self, commons: &mut Commons, header: &Header, slice: Option<u16>) {
        let sent = self.ring.sent();
        // SAFETY: only this link writes the port, and the slot was found free.
        unsafe { self.ring.vacant().set_header(header) };
        self.ring.publish();
        self.sender.held[sent as usize % SLOTS] = Held { side: self.sender.side.mark(), slice };
        commons.moves += 1;
        self.theirs.wake();
    }

    /// Writes the next frame's checksum, from the payload's `source` and not from a copy.
    #[cold]
    fn seal(&mut self, header: Header, source: RawBuf) {
        let header = Header { number: 0, ..header };
        // SAFETY: the caller of `send` vouches for the source, and `send` found the slot free.
        unsafe {
            let checksum = frame::checksum(bytemuck::bytes_of(&header), source.as_slice());
            self.outbound.checksum(self.ring.sent()).write(checksum);
        }
    }
}
