//! A connection whose messages are encrypted, on any network.
//!
//! Each message is cut into Noise *records*, and each record is one message of the plugin. A record
//! of the greatest length means that more follow, so a message ends with a shorter record, which may
//! be empty. A record's length is authenticated, and so therefore is each message's end.
//!
//! The plugin sees only this connection's own memory, and never a user's buffer.

use std::{collections::VecDeque, mem, os::fd::RawFd};

use oxccl_noise::{MAX_PLAINTEXT, MAX_RECORD, Session, TAG_BYTES};

use super::rail::{Direction, MAX_POSTED, NetResult, RailConn, host_buffer};
use crate::{AlignedBuf, LinkError, RawBuf, memory::ByteRing};

/// How many of the longest records the send ring holds. Each write to the network should be large,
/// and the ring should stay in the cache.
const SEND_RECORDS: usize = 3;

/// How many receives are posted on a network that moves a message only once its receive is posted.
/// Any other network needs one.
const RECEIVES_AHEAD: usize = 4;

const NOT_AUTHENTIC: &str = "a message failed authentication: the network or someone on it changed \
                             the data";

/// A record that the plugin is sending.
struct SentRecord {
    /// Where the send ring's contents ended with this record in it.
    mark: u64,
    ends_message: bool,
}

pub(crate) struct EncryptedConn {
    /// First, so that it is dropped before the memory that it may be using.
    pub(super) rail: RailConn,
    session: Session,
    /// The send ring, then a slot for each posted receive, and then a spare slot.
    memory: AlignedBuf,
    slot_bytes: usize,

    /// The parts of the posted sends that are not yet encrypted.
    unsent: VecDeque<RawBuf>,
    ring: ByteRing,
    sent: VecDeque<SentRecord>,

    /// The posted receives, and how many bytes the oldest has.
    targets: VecDeque<RawBuf>,
    filled: usize,
    slots: usize,
    /// The slot of the next record to arrive. It is none until the first receive, because a
    /// connection of a one-way network may only send.
    next_slot: Option<usize>,
}

impl EncryptedConn {
    /// Wraps a connection for messages of up to `longest` bytes.
    pub(crate) fn new(rail: RailConn, session: Session, longest: usize) -> Result<Self, LinkError> {
        let slot_bytes = (longest + TAG_BYTES).min(MAX_RECORD).next_multiple_of(64);
        let slots = if rail.registers() { RECEIVES_AHEAD } else { 1 };
        let size = (SEND_RECORDS + slots + 1) * slot_bytes;
        Ok(Self {
            rail,
            session,
            memory: AlignedBuf::stable(size, "for an encrypted connection")?,
            slot_bytes,
            unsent: VecDeque::with_capacity(MAX_POSTED),
            ring: ByteRing::new(SEND_RECORDS * slot_bytes, 0),
            sent: VecDeque::with_capacity(MAX_POSTED),
            targets: VecDeque::with_capacity(MAX_POSTED),
            filled: 0,
            slots,
            next_slot: None,
        })
    }

    fn slot(&self, index: usize) -> RawBuf {
        self.memory.all().part((SEND_RECORDS + index) * self.slot_bytes, self.slot_bytes)
    }

    fn post_slot(&mut self, index: usize) -> NetResult<()> {
        // SAFETY: the slot is this connection's own, and is not read until its receive completes.
        unsafe { self.rail.post(host_buffer(self.slot(index)), Direction::In) }
    }

    /// # Safety
    /// As for [`RailConn::post`], and the buffer must be in host memory.
    #[inline]
    pub(super) unsafe fn post(&mut self, buffer: RawBuf, direction: Direction) -> NetResult<()> {
        if direction == Direction::Out {
            self.unsent.push_back(buffer);
            return Ok(());
        }
        self.targets.push_back(buffer);
        if self.next_slot.is_none() {
            self.next_slot = Some(0);
            (0..self.slots).try_for_each(|index| self.post_slot(index))?;
        }
        Ok(())
    }

    /// Encrypts and posts as many records as there is room for.
    fn post_records(&mut self) -> NetResult<()> {
        while self.sent.len() < MAX_POSTED
            && let Some(rest) = self.unsent.front_mut()
        {
            let len = rest.size().min(MAX_PLAINTEXT);
            self.ring.restart_if_empty();
            let Some(offset) = self.ring.reserve(len + TAG_BYTES) else { break };
            let record = self.memory.all().part(offset, len + TAG_BYTES);
            // SAFETY: the plaintext is valid and unchanged until its send completes. The record's
            // bytes were just reserved, and stay so until the plugin has sent them.
            unsafe {
                self.session.encrypt(rest.first(len).as_slice(), record.as_mut_slice());
                self.rail.post(host_buffer(record), Direction::Out)?;
            }
            *rest = rest.skip(len);
            let ends_message = len < MAX_PLAINTEXT;
            self.unsent.pop_front_if(|_| ends_message);
            self.sent.push_back(SentRecord { mark: self.ring.mark(), ends_message });
        }
        Ok(())
    }

    /// How many more sends have completed.
    pub(super) fn poll_send(&mut self) -> NetResult<usize> {
        let mut messages = 0;
        // Go on until the plugin takes no more, so that its descriptor is right to sleep on.
        loop {
            self.post_records()?;
            let completed = if self.sent.is_empty() { 0 } else { self.rail.poll_send()? };
            for record in self.sent.drain(..completed.min(self.sent.len())) {
                self.ring.release(record.mark);
                messages += usize::from(record.ends_message);
            }
            if completed == 0 || self.unsent.is_empty() {
                return Ok(messages);
            }
        }
    }

    /// The size of the oldest receive's message, once all of it has proved authentic.
    pub(super) fn poll_receive(&mut self) -> NetResult<Option<usize>> {
        while let (Some(&target), Some(slot)) = (self.targets.front(), self.next_slot)
            && let Some(size) = self.rail.poll_receive()?
        {
            let record = self.slot(slot).first(size.min(self.slot_bytes));
            let len = self.decrypt(record, target.skip(self.filled))?;
            self.filled += len;
            self.next_slot = Some(if slot + 1 == self.slots { 0 } else { slot + 1 });
            self.post_slot(slot)?;
            if len < MAX_PLAINTEXT {
                self.targets.pop_front();
                return Ok(Some(mem::take(&mut self.filled)));
            }
        }
        Ok(None)
    }

    /// Decrypts a record to the start of `room`, and returns the plaintext's length.
    fn decrypt(&mut self, record: RawBuf, room: RawBuf) -> NetResult<usize> {
        // Decryption needs room for the tag too, which the end of a target lacks.
        let is_direct = room.size() >= record.size();
        let plaintext = if is_direct { room } else { self.slot(self.slots) };
        // SAFETY: the record's receive has completed. The plaintext goes to the spare slot, or to a
        // posted target, which nothing else uses until it completes.
        let len = unsafe { self.session.decrypt(record.as_slice(), plaintext.as_mut_slice()) };
        let len = len.map_err(|_| NOT_AUTHENTIC)?;
        if len > room.size() {
            return Err("a message is longer than the buffer that receives it".into());
        }
        if !is_direct {
            // SAFETY: as above, and the spare slot is no part of the target.
            unsafe { room.copy_from(plaintext.first(len)) };
        }
        Ok(len)
    }

    /// The descriptor on which progress would show, and whether it is awaited for writing.
    pub(super) fn descriptor(&mut self, direction: Direction) -> Option<(RawFd, bool)> {
        self.rail.descriptor(direction)
    }
}
