//! The sending end of a channel.

use std::{collections::VecDeque, ptr};

use oxccl_sdk::Result;

use super::{
    Announcement, End, WINDOW, announcement::Chunk, requests::Content, staging::CHUNK_BYTES,
};

pub(super) struct Sender {
    chunk_bytes: usize,
    /// The chunks whose sends have not completed, each with whether it is in device memory.
    unfinished: VecDeque<(Chunk, bool)>,
    /// Where the next chunk starts in its message.
    offset: usize,
    /// While an announcement is in flight, further chunks wait and then share the next one.
    is_announcing: bool,
    pub(super) has_announced_closing: bool,
}

impl Sender {
    pub(super) fn new(message_limit: usize) -> Self {
        Self {
            chunk_bytes: CHUNK_BYTES.min(message_limit),
            unfinished: VecDeque::with_capacity(WINDOW),
            offset: 0,
            is_announcing: false,
            has_announced_closing: false,
        }
    }

    pub(super) fn advance(&mut self, end: &mut End) -> Result<bool> {
        let mut moved = !self.is_announcing && !self.has_announced_closing && self.announce(end)?;
        while let Some(content) = end.requests.poll()? {
            moved = true;
            if content == Content::Announcement {
                self.is_announcing = false;
            } else if let Some((chunk, is_on_device)) = self.unfinished.pop_front() {
                let mut mailbox = end.mailbox.lock();
                mailbox.device_chunks -= usize::from(is_on_device);
                if chunk.is_last {
                    mailbox.complete(0);
                }
            }
        }
        Ok(moved)
    }

    /// Queues an announcement and its chunks, if there is anything to announce. A chunk of host
    /// memory is copied first, so that it can be sent whatever the runtime does meanwhile.
    fn announce(
        &mut self,
        End { mailbox, requests, staging, has_peer_left }: &mut End,
    ) -> Result<bool> {
        let mut mailbox = mailbox.lock();
        let is_closing = mailbox.failure.is_some() || *has_peer_left;
        let mut announcement = Announcement::default();
        let mut sources = [None; WINDOW];
        for source in
            sources.iter_mut().take(if is_closing { 0 } else { WINDOW - self.unfinished.len() })
        {
            let ended = self.unfinished.iter().filter(|(chunk, _)| chunk.is_last).count();
            let Some(buffer) = mailbox.buffers.get(ended) else { break };
            let rest = buffer.memory.size - self.offset;
            let chunk =
                Chunk { size: rest.min(self.chunk_bytes), is_last: rest <= self.chunk_bytes };
            let bytes = buffer.memory.part(self.offset, chunk.size);
            let is_on_device = buffer.is_on_device && chunk.size > 0;
            if is_on_device {
                mailbox.device_chunks += 1;
                *source = Some(bytes);
            } else {
                let Some(slot) = staging.take_slot(chunk.size)? else { break };
                // SAFETY: a buffer is valid while it is in the mailbox, and the slot is free.
                unsafe { ptr::copy_nonoverlapping(bytes.start(), slot.start(), chunk.size) };
                *source = Some(slot);
            }
            self.offset = if chunk.is_last { 0 } else { self.offset + chunk.size };
            self.unfinished.push_back((chunk, is_on_device));
            announcement.push(chunk);
        }
        if announcement.is_closing() && !is_closing {
            return Ok(false);
        }
        let place = staging.announcement();
        // SAFETY: no announcement is in flight, and its place is aligned. Staging memory lasts until
        // the connection is closed, and the runtime waits for chunks that count in `device_chunks`.
        unsafe {
            place.start().cast::<Announcement>().write(announcement);
            requests.push(Content::Announcement, place);
            sources.into_iter().flatten().for_each(|source| requests.push(Content::Chunk, source));
        }
        self.is_announcing = true;
        self.has_announced_closing = is_closing;
        Ok(true)
    }
}
