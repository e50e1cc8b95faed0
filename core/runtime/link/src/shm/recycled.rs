//! Bounce buffers whose ownership moves with the frame. The receiver keeps the buffer, and uses it
//! for a later send to the same peer.
//!
//! The receiver has just read those cache lines, so writing them is cheap. Writing lines that the
//! other core read last was six times slower between the dies of an AMD EPYC.

use crate::pool::SLICES;

/// The most slices that each rank dedicates to one link as recycled buffers.
pub(super) const MAX_RECYCLED: usize = 8;

/// One slice. Indices below [`SLICES`] are in this rank's pool, and the rest are in the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RecycledBuf(pub(super) usize);

impl RecycledBuf {
    /// The same slice as the peer numbers it.
    pub(super) fn to_peer_index(self) -> Self {
        Self(self.0 ^ SLICES)
    }
}

/// The buffers that this rank holds, most recently read last, each with the bytes that it read
/// there.
pub(super) struct RecycledBufs(Vec<(RecycledBuf, usize)>);

impl RecycledBufs {
    pub(super) fn new() -> Self {
        Self(Vec::with_capacity(2 * MAX_RECYCLED))
    }

    #[inline]
    pub(super) fn keep(&mut self, buffer: RecycledBuf, bytes_read: usize) {
        self.0.push((buffer, bytes_read));
    }

    /// Takes the buffer whose bytes that were read best fit a payload of `len`. Beyond those bytes,
    /// the lines may still be in the peer's cache. So a message's short tail must not swap buffers
    /// with its full slices, which made such messages three times slower.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Option<RecycledBuf> {
        self.take_latest(len).or_else(|| self.take_best_fit(len))
    }

    /// Takes the latest buffer, if exactly `len` bytes were read there.
    #[inline(always)]
    pub(super) fn take_latest(&mut self, len: usize) -> Option<RecycledBuf> {
        self.0.pop_if(|latest| latest.1 == len).map(|latest| latest.0)
    }

    fn take_best_fit(&mut self, len: usize) -> Option<RecycledBuf> {
        let misfit = |&index: &usize| (self.0[index].1 < len, self.0[index].1.abs_diff(len));
        let best = (0..self.0.len()).rev().min_by_key(misfit)?;
        Some(self.0.remove(best).0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_gets_the_latest_buffer_that_was_read_just_far_enough() {
        let mut held = RecycledBufs::new();
        [9000, 9000, 200, 5000, 100]
            .into_iter()
            .enumerate()
            .for_each(|(index, read)| held.keep(RecycledBuf(index), read));
        let taken =
            [9000, 150, 9500, 9500, 100, 100].map(|len| held.take(len).map(|buffer| buffer.0));
        assert_eq!(taken, [Some(1), Some(2), Some(0), Some(3), Some(4), None]);
    }
}
