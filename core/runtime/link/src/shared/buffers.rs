//! Memory for the frames that wait in substreams. It is reused, so that an idle substream holds
//! none and a busy substream allocates none.

use std::collections::VecDeque;

use crate::links::QueuedFrame;
use crate::{AlignedBuf, LinkError, frame::MAX_COPIED};

/// Buffers have sizes that are powers of two, from this one up.
const SMALLEST: usize = 128;
const SIZES: usize = (MAX_COPIED / SMALLEST).ilog2() as usize + 1;

/// The most free buffers of each size, and the most free queues, that are kept.
const KEPT: usize = 16;

#[derive(Default)]
pub(super) struct Buffers {
    free: [Vec<AlignedBuf>; SIZES],
    queues: Vec<VecDeque<QueuedFrame>>,
}

fn size_index(size: usize) -> usize {
    (size / SMALLEST).ilog2() as usize
}

impl Buffers {
    /// A buffer with room for `len` bytes, which are at most [`MAX_COPIED`].
    pub(super) fn take(&mut self, len: usize) -> Result<AlignedBuf, LinkError> {
        let size = len.max(SMALLEST).next_power_of_two();
        self.free[size_index(size)].pop().map_or_else(|| AlignedBuf::for_frame(size), Ok)
    }

    pub(super) fn give_back(&mut self, buffer: AlignedBuf) {
        let free = &mut self.free[size_index(buffer.all().size())];
        if free.len() < KEPT {
            free.push(buffer);
        }
    }

    pub(super) fn push(&mut self, queue: &mut VecDeque<QueuedFrame>, frame: QueuedFrame) {
        if queue.capacity() == 0 {
            *queue = self.queues.pop().unwrap_or_default();
        }
        queue.push_back(frame);
    }

    /// The first frame in `queue`. A queue that is left empty gives up its memory.
    pub(super) fn pop(&mut self, queue: &mut VecDeque<QueuedFrame>) -> Option<QueuedFrame> {
        let frame = queue.pop_front()?;
        if queue.is_empty() {
            let empty = std::mem::take(queue);
            self.queues.extend((self.queues.len() < KEPT).then_some(empty));
        }
        Some(frame)
    }
}
