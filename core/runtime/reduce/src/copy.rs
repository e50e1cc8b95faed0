//! Copying payloads.

/// Below this, choosing a loop costs more than it saves.
#[cfg(target_arch = "x86_64")]
const MIN_VECTOR_COPY: usize = 1024;

/// Copies `len` bytes. From a few kilobytes up, the C library uses a string instruction, which is
/// slower than vector moves when the lines are in another core's cache. On AMD it is also very slow
/// if the target's page offset is a few bytes past the source's, as is usual after `malloc`.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline]
pub unsafe fn copy(target: *mut u8, source: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= MIN_VECTOR_COPY && target.addr().abs_diff(source.addr()) >= len {
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has AVX-512, and the caller's valid ranges do not overlap.
            return unsafe { x86::avx512(target, source, len) };
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2, and the caller's valid ranges do not overlap.
            return unsafe { x86::avx2(target, source, len) };
        }
    }
    // SAFETY: the caller guarantees that both ranges are valid.
    unsafe { target.copy_from(source, len) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256i, __m512i};

    /// Copies at least one vector. All but the first and last are stored aligned.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline(always)]
    unsafe fn vectors<V>(target: *mut u8, source: *const u8, len: usize) {
        let width = size_of::<V>();
        let last = len - size_of::<V>();
        // SAFETY: every offset is at most `last`, so each vector lies inside both ranges.
        unsafe {
            let load = |offset: usize| source.add(offset).cast::<V>().read_unaligned();
            target.cast::<V>().write_unaligned(load(0));
            let mut offset = target.addr().next_multiple_of(width) - target.addr();
            // Volatile, or the compiler would turn the loops back into calls of the library.
            let step = |offset: usize| target.add(offset).cast::<V>().write_volatile(load(offset));
            // Unrolled, or the speed would depend on how the linker aligned the loop.
            while offset + 3 * width < last {
                step(offset);
                step(offset + width);
                step(offset + 2 * width);
                step(offset + 3 * width);
                offset += 4 * width;
            }
            while offset < last {
                step(offset);
                offset += width;
            }
            target.add(last).cast::<V>().write_unaligned(load(last));
        }
    }

    #[target_feature(enable = "avx512f")]
    pub(super) unsafe fn avx512(target: *mut u8, source: *const u8, len: usize) {
        // SAFETY: the caller guarantees valid, disjoint ranges of at least one vector.
        unsafe { vectors::<__m512i>(target, source, len) }
    }

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn avx2(target: *mut u8, source: *const u8, len: usize) {
        // SAFETY: the caller guarantees valid, disjoint ranges of at least one vector.
        unsafe { vectors::<__m256i>(target, source, len) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_copies_exactly_the_range_at_any_alignment() {
        let source: Vec<u8> = (0..1400_u32).map(|i| (i % 251) as u8 + 1).collect();
        for (start, len) in (0..65).flat_map(|start| (1000..1300).map(move |len| (start, len))) {
            let mut target = [0; 1400];
            let mut expected = [0; 1400];
            expected[start..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: both ranges are inside their arrays.
            unsafe { super::copy(target[start..].as_mut_ptr(), source[3..].as_ptr(), len) };
            assert_eq!(target, expected);
        }
    }

    #[test]
    fn the_ranges_may_overlap() {
        let original: Vec<u8> = (0..4000_u32).map(|i| (i % 251) as u8).collect();
        for to in [0, 1, 1290, 1300, 1310, 2499, 2500] {
            let mut found = original.clone();
            let mut expected = original.clone();
            expected.copy_within(1300..2500, to);
            let start = found.as_mut_ptr();
            // SAFETY: both ranges are inside the vector.
            unsafe { super::copy(start.add(to), start.add(1300), 1200) };
            assert_eq!(found, expected);
        }
    }
}
