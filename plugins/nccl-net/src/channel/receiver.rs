//! The receiving end of a channel.

use std::{collections::VecDeque, ptr};

use oxccl_sdk::{Error, Result};

use super::{Announcement, End, WINDOW, announcement::Chunk, requests::Content};
use crate::comm::Registered;

/// A chunk whose receive has been queued.
struct Incoming {
    chunk: Chunk,
    /// Where the chunk starts in its message.
    offset: usize,
    /// Where the plugin puts it: in the runtime's buffer if that is on a device, or else in a slot.
    place: Registered,
    is_on_device: bool,
}

#[derive(Default)]
pub(super) struct Receiver {
    /// The chunks that have been announced, and have no receive yet.
    announced: VecDeque<Chunk>,
    /// Where the first of those starts in its message.
    offset: usize,
    /// The chunks that have not been delivered, of which the first `arrived` are complete.
    incoming: VecDeque<Incoming>,
    arrived: usize,
    awaits_announcement: bool,
    pub(super) is_closed_by_peer: bool,
}

fn too_large(room: usize) -> Error {
    Error::new(format!("received a message that is larger than its buffer of {room} bytes"))
}

impl Receiver {
    pub(super) fn is_finished(&self) -> bool {
        self.is_closed_by_peer && self.incoming.is_empty()
    }

    pub(super) fn advance(&mut self, end: &mut End) -> Result<bool> {
        let mut moved = self.queue_receives(end)?;
        while let Some(content) = end.requests.poll()? {
            moved = true;
            if content == Content::Chunk {
                self.arrived += 1;
                continue;
            }
            let place = end.staging.announcement();
            // SAFETY: the receive has completed, the place is aligned, and any bytes are valid.
            let announcement = unsafe { place.start().cast::<Announcement>().read() };
            self.awaits_announcement = false;
            self.is_closed_by_peer = announcement.is_closing();
            self.announced.extend(announcement.chunks()?);
            self.queue_receives(end)?;
        }
        while self.arrived > 0 && self.deliver(end)? {
            moved = true;
            self.arrived -= 1;
            self.incoming.pop_front();
        }
        Ok(moved)
    }

    /// Queues a receive for each announced chunk that has somewhere to go, and after the last of
    /// them for the next announcement.
    fn queue_receives(
        &mut self,
        End { mailbox, requests, staging, has_peer_left }: &mut End,
    ) -> Result<bool> {
        let mut moved = false;
        while let Some(&chunk) = self.announced.front().filter(|_| self.incoming.len() < WINDOW) {
            let mut mailbox = mailbox.lock();
            let ended = self.incoming.iter().filter(|incoming| incoming.chunk.is_last).count();
            let place = match mailbox.buffers.get(ended).copied() {
                Some(buffer) if self.offset + chunk.size > buffer.memory.size => {
                    mailbox.fail(too_large(buffer.memory.size));
                    None
                }
                Some(buffer) if buffer.is_on_device && chunk.size > 0 => {
                    mailbox.device_chunks += 1;
                    Some(buffer.memory.part(self.offset, chunk.size))
                }
                // Only its buffer tells whether a chunk is for a device. But a sender that is
                // closing must not wait for a buffer that may never come.
                None if mailbox.failure.is_none() && !*has_peer_left => break,
                _ => None,
            };
            let is_on_device = place.is_some();
            let Some(place) =
                place.map_or_else(|| staging.take_slot(chunk.size), |it| Ok(Some(it)))?
            else {
                break;
            };
            // SAFETY: staging memory lasts until the connection is closed, and the runtime waits
            // for chunks that count in `device_chunks`.
            unsafe { requests.push(Content::Chunk, place) };
            self.incoming.push_back(Incoming { chunk, offset: self.offset, place, is_on_device });
            self.offset = if chunk.is_last { 0 } else { self.offset + chunk.size };
            self.announced.pop_front();
            moved = true;
        }
        if self.announced.is_empty() && !self.awaits_announcement && !self.is_closed_by_peer {
            // SAFETY: staging memory lasts until the connection is closed.
            unsafe { requests.push(Content::Announcement, staging.announcement()) };
            self.awaits_announcement = true;
        }
        Ok(moved)
    }

    /// Gives the oldest chunk, which has arrived, to the runtime. Returns false if it must wait.
    fn deliver(&mut self, End { mailbox, requests, .. }: &mut End) -> Result<bool> {
        let Incoming { chunk, offset, place, is_on_device } = self.incoming[0];
        // SAFETY: the chunk still counts in `device_chunks`.
        if is_on_device && !unsafe { requests.flush(place) }? {
            return Ok(false);
        }
        let mut mailbox = mailbox.lock();
        mailbox.device_chunks -= usize::from(is_on_device);
        match mailbox.buffers.front().copied() {
            None => return Ok(mailbox.failure.is_some()),
            Some(_) if is_on_device || chunk.size == 0 => {}
            Some(buffer) if buffer.is_on_device => mailbox.fail(Error::new(super::PEER_CLOSED)),
            Some(buffer) if offset + chunk.size > buffer.memory.size => {
                mailbox.fail(too_large(buffer.memory.size))
            }
            Some(buffer) => {
                let target = buffer.memory.part(offset, chunk.size);
                // SAFETY: a buffer is valid while it is in the mailbox, and the slot is complete.
                unsafe { ptr::copy_nonoverlapping(place.start(), target.start(), chunk.size) };
            }
        }
        if chunk.is_last {
            mailbox.complete(offset + chunk.size);
        }
        Ok(true)
    }
}
