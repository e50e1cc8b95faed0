//! Lets oxccl work directly on blocks that have gaps between them or are out of order.
//!
//! In an uneven gather, scatter or all-to-all, each step of a built-in plan stays inside one block.
//! So the plan for packed blocks serves, if each block's address is shifted.

use std::ops::Range;

use super::buffer::{Blocks, Buffer, NO_BYTES};

/// The addresses to give oxccl, which the shifts are relative to.
pub(super) struct Shifted {
    pub(super) input: *mut u8,
    pub(super) output: *mut u8,
    pub(super) is_in_place: bool,
}

/// Fills `shifts` as [`oxccl_engine::CollArgs::shifts`] needs. Returns `None` if a buffer needs a
/// copy anyway, because of its datatype or because the two may overlap.
#[inline(never)]
pub(super) fn shift_blocks(
    buffers: [Option<Buffer<'_>>; 2],
    (rank, size): (usize, usize),
    shifts: &mut Vec<isize>,
) -> Option<Shifted> {
    let buffers = buffers.map(|buffer| buffer.filter(|buffer| buffer.bytes > 0));
    if buffers.iter().flatten().any(|buffer| !buffer.datatype.is_dense) {
        return None;
    }
    shifts.clear();
    shifts.resize(2 * size, 0);
    let (input_shifts, output_shifts) = shifts.split_at_mut(size);
    let reaches = [measure(buffers[0], input_shifts), measure(buffers[1], output_shifts)];

    let overlap = reaches[0].start.max(reaches[1].start) < reaches[0].end.min(reaches[1].end);
    if let (true, [Some(input), Some(output)]) = (overlap, buffers) {
        // In place, the blocks that both buffers have are the same memory.
        let is_same = |rank: usize| {
            let (a, b) = (input.block(rank), output.block(rank));
            a.bytes == b.bytes && a.packed() == b.packed()
        };
        let has_one_block = buffers.iter().flatten().any(|it| matches!(it.blocks, Blocks::One));
        let is_in_place = if has_one_block { is_same(rank) } else { (0..size).all(is_same) };
        if !is_in_place {
            return None;
        }
    }
    let [input, output] = buffers.map(|buffer| buffer.map_or(NO_BYTES, Buffer::first_byte));
    Some(Shifted { input, output, is_in_place: overlap })
}

/// Writes the shift of each of the buffer's blocks, and returns the addresses that they span.
fn measure(buffer: Option<Buffer<'_>>, shifts: &mut [isize]) -> Range<usize> {
    let Some(buffer) = buffer else { return 0..0 };
    let blocks = if matches!(buffer.blocks, Blocks::One) { 1 } else { shifts.len() };
    let mut packed_at = buffer.first_byte().addr();
    let (mut lowest, mut highest) = (usize::MAX, 0);
    for (rank, shift) in shifts.iter_mut().enumerate().take(blocks) {
        let block = buffer.block(rank);
        if block.bytes > 0 {
            let at = block.first_byte().addr();
            *shift = at.wrapping_sub(packed_at) as isize;
            packed_at = packed_at.wrapping_add(block.bytes);
            (lowest, highest) = (lowest.min(at), highest.max(at + block.bytes));
        }
    }
    lowest..highest
}
