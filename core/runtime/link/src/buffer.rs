//! [`RawBuf`], the only type by which links refer to memory.

use bytemuck::Pod;
use oxccl_reduce::copy;

use crate::cpu::{self, NonTemporal};

/// An address and a length of memory that something else owns: a user's buffer, a link's own
/// memory, a peer's or a device's.
///
/// Taking a subrange is safe, and panics out of bounds. Touching the bytes is unsafe, because the
/// caller must know that the owner still keeps them and that nothing else is writing them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawBuf {
    start: *mut u8,
    len: usize,
}

// SAFETY: it is only a range of addresses, and every method that touches them is unsafe.
unsafe impl Send for RawBuf {}
// SAFETY: a shared reference gives only a copy of the range.
unsafe impl Sync for RawBuf {}

impl RawBuf {
    /// No bytes.
    pub const EMPTY: Self = Self::new(std::ptr::dangling(), 0);

    /// The `len` bytes at `start`.
    #[inline]
    pub const fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), len }
    }

    /// Where the bytes start, for a plugin or a kernel.
    #[inline]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// How many bytes there are.
    #[inline]
    pub fn size(self) -> usize {
        self.len
    }

    /// The `len` bytes at `offset`, if they are all inside.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        let is_inside = offset <= self.len && len <= self.len - offset;
        is_inside.then(|| Self { start: self.start.wrapping_add(offset), len })
    }

    /// The `len` bytes at `offset`.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("a part of a buffer lies inside it")
    }

    /// The first `len` bytes.
    #[inline]
    pub fn first(self, len: usize) -> Self {
        self.part(0, len)
    }

    /// All but the first `len` bytes.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        self.part(len, self.len.wrapping_sub(len))
    }

    /// Starts to bring the bytes into this core's cache.
    #[inline]
    pub fn prefetch(self) {
        (0..self.len).step_by(64).for_each(|offset| cpu::prefetch(self.start.wrapping_add(offset)));
    }

    /// # Safety
    /// The bytes must be host memory that stays allocated and unchanged for `'a`.
    #[inline]
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the caller promises that the bytes are valid for that long.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The bytes must be host memory that stays allocated, and that nothing else uses, for `'a`.
    #[inline]
    pub(crate) unsafe fn as_mut_slice<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller promises that the bytes are valid and unshared for that long.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// The value at the start.
    ///
    /// # Safety
    /// The bytes must be host memory that is allocated, and that nothing is writing.
    #[inline]
    pub(crate) unsafe fn read<T: Pod>(self) -> T {
        // SAFETY: the value lies inside the bytes, which the caller promises can be read.
        unsafe { self.first(size_of::<T>()).start.cast::<T>().read_unaligned() }
    }

    /// Puts a value at the start.
    ///
    /// # Safety
    /// The bytes must be host memory that is allocated and writable, and that nothing else uses.
    #[inline]
    pub(crate) unsafe fn write<T: Pod>(self, value: T) {
        // SAFETY: the value lies inside the bytes, which the caller promises can be written.
        unsafe { self.first(size_of::<T>()).start.cast::<T>().write_unaligned(value) }
    }

    /// Copies all of `source` to the start. The two may overlap.
    ///
    /// # Safety
    /// Both must be host memory that is allocated. Nothing else may write `source`, or use the
    /// target.
    #[inline]
    pub unsafe fn copy_from(self, source: Self) {
        // SAFETY: the copy lies inside both buffers, which the caller promises are valid.
        unsafe { copy(self.first(source.len).start, source.start, source.len) }
    }

    /// As [`Self::copy_from`], but with non-temporal stores if `non_temporal` is given.
    ///
    /// # Safety
    /// With `non_temporal`, the two may not overlap, and the target is in use until that is
    /// dropped.
    #[inline]
    pub unsafe fn copy_with(self, source: Self, non_temporal: Option<&NonTemporal>) {
        // SAFETY: the copy lies inside both buffers, which the caller promises are valid.
        unsafe {
            match non_temporal {
                Some(store) => store.copy(self.first(source.len).start, source.start, source.len),
                None => self.copy_from(source),
            }
        }
    }
}

impl From<&[u8]> for RawBuf {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr(), bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn a_part_must_lie_inside() {
        let bytes = RawBuf::from(&[0_u8, 1, 2, 3][..]);
        // SAFETY: the bytes are a constant.
        assert_eq!(unsafe { bytes.skip(1).first(2).as_slice() }, [1, 2]);
        assert_eq!(bytes.part(4, 0).size(), 0);
        for (offset, len) in [(0, 5), (4, 1), (5, 0), (1, usize::MAX), (usize::MAX, 2)] {
            assert_eq!(bytes.get(offset, len), None);
        }
        assert!(catch_unwind(|| bytes.skip(5)).is_err());
    }

    #[test]
    fn nothing_is_written_to_a_target_that_is_too_short() {
        let mut memory = [0_u8; 8];
        let target = RawBuf::new(memory.as_mut_ptr(), 3);
        let source = RawBuf::from(&[1_u8; 4][..]);
        // SAFETY: both buffers are live, and nothing else uses them.
        unsafe {
            assert!(catch_unwind(|| target.copy_from(source)).is_err());
            assert!(catch_unwind(|| target.copy_with(source, Some(&NonTemporal))).is_err());
            assert!(catch_unwind(|| target.write(1_u32)).is_err());
        }
        assert_eq!(memory, [0; 8]);
    }
}
