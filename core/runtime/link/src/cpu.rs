//! Cache control: prefetches, string copies and non-temporal stores. Only x86-64 has them;
//! elsewhere copies are plain.

#[cfg(target_arch = "x86_64")]
use std::arch::{
    asm,
    x86_64::{_mm_sfence, _mm_stream_si128, _mm512_stream_si512, _rdtsc},
};

/// Prefetches the cache line at `address`, which this core is about to write.
#[inline]
pub(crate) fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory, and never faults.
    unsafe {
        asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Prefetches the cache line at `address`, which this core is about to read.
#[inline]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory, and never faults.
    unsafe {
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// A timestamp counter, for comparing one copy with another. It may jump.
#[inline]
pub(crate) fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        _rdtsc()
    }
    #[cfg(not(target_arch = "x86_64"))]
    0
}

/// Copies with the string instruction, which can overwrite a whole cache line without fetching it.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub(crate) unsafe fn string_copy(target: *mut u8, source: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller guarantees valid, disjoint ranges. Rust keeps the direction flag clear.
    unsafe {
        asm!(
            "rep movsb",
            inout("rdi") target => _,
            inout("rsi") source => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller guarantees valid, disjoint ranges.
    unsafe {
        target.copy_from_nonoverlapping(source, len);
    }
}

/// A guard for non-temporal copies, which write to memory without first fetching the target's
/// lines. Dropping the guard fences, so that the copies are complete and ordered before later
/// stores.
pub struct NonTemporal;

impl NonTemporal {
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`]. Nothing may use the target until `self` is
    /// dropped.
    #[inline]
    pub(crate) unsafe fn copy(&self, target: *mut u8, source: *const u8, len: usize) {
        // SAFETY: the caller guarantees valid, disjoint ranges, and the CPU's features are checked
        // here.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            match is_x86_feature_detected!("avx512f") {
                true => stream_avx512(target, source, len),
                false => stream(target, source, len, _mm_stream_si128),
            }
        }
        // SAFETY: the caller guarantees valid, disjoint ranges.
        #[cfg(not(target_arch = "x86_64"))]
        unsafe {
            target.copy_from_nonoverlapping(source, len);
        }
    }
}

impl Drop for NonTemporal {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: every x86-64 processor has the instruction.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            _mm_sfence();
        }
    }
}

/// Copies with `store`, except for the two ends that do not fill an aligned vector.
///
/// # Safety
/// As for [`NonTemporal::copy`], and the processor must have the instruction.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn stream<V>(target: *mut u8, source: *const u8, len: usize, store: unsafe fn(*mut V, V)) {
    let width = size_of::<V>();
    let start = (target.addr().wrapping_neg() % width).min(len);
    let end = len - (len - start) % width;
    // SAFETY: all three parts lie in the caller's valid ranges, and the middle part is whole,
    // aligned vectors.
    unsafe {
        target.copy_from_nonoverlapping(source, start);
        for at in (start..end).step_by(width) {
            store(target.add(at).cast(), source.add(at).cast::<V>().read_unaligned());
        }
        target.add(end).copy_from_nonoverlapping(source.add(end), len - end);
    }
}

/// # Safety
/// As for [`stream`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn stream_avx512(target: *mut u8, source: *const u8, len: usize) {
    // SAFETY: the caller guarantees valid, disjoint ranges, and a CPU with AVX-512.
    unsafe { stream(target, source, len, _mm512_stream_si512) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_fills_exactly_its_range(copy: impl Fn(&NonTemporal, *mut u8, *const u8, usize)) {
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..65).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let mut target = [0; 300];
            let mut expected = [0; 300];
            expected[start..][..len].copy_from_slice(&source[3..][..len]);
            copy(&NonTemporal, target[start..].as_mut_ptr(), source[3..].as_ptr(), len);
            assert_eq!(target, expected);
        }
    }

    #[test]
    fn an_non_temporal_copy_fills_exactly_its_range_at_any_alignment() {
        // SAFETY: both ranges are inside their arrays.
        assert_fills_exactly_its_range(|it, to, from, len| unsafe { it.copy(to, from, len) });
        #[cfg(target_arch = "x86_64")]
        // SAFETY: both ranges are inside their arrays, and every x86-64 CPU has the instruction.
        assert_fills_exactly_its_range(|_, to, from, len| unsafe {
            stream(to, from, len, _mm_stream_si128);
        });
    }
}
