//! Test data whose bytes identify their seed and position.

use std::sync::LazyLock;

/// A prime, so that no shift by a power of two maps the pattern onto itself.
const PERIOD: usize = 65_521;

/// Two periods, so that a whole period can be sliced from any start.
static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 1u32;
    let next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    Vec::from_iter((0..PERIOD).map(next)).repeat(2)
});

fn period(seed: usize) -> &'static [u8] {
    &TABLE[seed.wrapping_mul(7919) % PERIOD..][..PERIOD]
}

pub(crate) fn fill(bytes: &mut [u8], seed: usize) {
    bytes.chunks_mut(PERIOD).for_each(|part| part.copy_from_slice(&period(seed)[..part.len()]));
}

pub(crate) fn make(size: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fill(&mut bytes, seed);
    bytes
}

/// The position of the first byte that differs from what [`fill`] writes.
pub(crate) fn mismatch(bytes: &[u8], seed: usize) -> Option<usize> {
    let expected = period(seed);
    let (index, part) = bytes.chunks(PERIOD).enumerate().find(|p| *p.1 != expected[..p.1.len()])?;
    part.iter().zip(expected).position(|(a, b)| a != b).map(|at| index * PERIOD + at)
}
