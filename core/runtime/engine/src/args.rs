//! A collective call with its buffers, as the engine and a device take it.

use std::{mem, ptr::NonNull};

use oxccl_abi::{Call, Collective, DataType, Shape};
use oxccl_reduce::Source;
use oxccl_select::Label;

use crate::Transfer;

/// A user's operator, over untyped memory.
pub trait Combine: Sync {
    /// Does as [`oxccl_reduce::reduce_with`], and returns false if the operator panicked.
    ///
    /// # Safety
    /// As for that function, with elements of the operator's type.
    unsafe fn combine(&self, target: *mut u8, sources: &[Source], count: usize) -> bool;
}

/// An operator as [`CollArgs`] holds it.
#[inline(always)]
pub fn erase_lifetime(operator: &dyn Combine) -> NonNull<dyn Combine> {
    // SAFETY: only the lifetime changes, and a raw pointer makes no claim about validity.
    unsafe { mem::transmute::<NonNull<dyn Combine + '_>, NonNull<dyn Combine>>(operator.into()) }
}

/// Whether an `input` and an `output` that overlap are laid out as in a call in place: the block of
/// `rank` is at the same address in both.
#[inline(always)]
pub fn has_in_place_layout(
    call: &Call<'_>,
    rank: usize,
    input: *const u8,
    output: *mut u8,
) -> bool {
    input.wrapping_add(own_block_offset(call, rank, call.input_shape(rank), call.input_counts()))
        == output.wrapping_add(own_block_offset(
            call,
            rank,
            call.output_shape(rank),
            call.output_counts(),
        ))
        && (call.collective.even() != Collective::ALL_TO_ALL
            || call.input_counts() == call.output_counts())
}

/// The bytes before the block of `rank`, in a buffer of that `shape`. Inlining keeps the call in
/// registers.
#[inline(always)]
fn own_block_offset(call: &Call<'_>, rank: usize, shape: Shape, counts: &[usize]) -> usize {
    let before = match shape {
        Shape::BlockPerRank if call.collective.is_uneven() => counts[..rank].iter().sum(),
        Shape::BlockPerRank => rank * call.count,
        Shape::OneBlock | Shape::Unused => 0,
    };
    before * call.element_size
}

/// A collective call with its buffers. Every lifetime in it is erased: see
/// [`Engine::submit_collective`](crate::Engine::submit_collective).
#[derive(Clone, Copy, Debug)]
pub struct CollArgs {
    /// The call.
    pub call: Call<'static>,
    /// The start of the input. In place it overlaps the output, and the smaller of the two is this
    /// rank's block of the larger.
    pub input: *const u8,
    /// The start of the output.
    pub output: *mut u8,
    /// This rank's factor in a scaled sum, as the bytes of one element.
    pub factor: [u8; 8],
    /// The operator, if it is the user's own.
    pub combine: Option<NonNull<dyn Combine>>,
    /// What a front end knows about the call.
    pub label: Label,
    /// Empty, or how many bytes each block is from where it would be if the blocks lay end to end:
    /// a shift for each rank's block of the input, and then for each of the output. Only a call in
    /// host memory whose counts are not shared may have shifts, and each step of its plan must stay
    /// inside one block.
    pub shifts: &'static [isize],
}

// SAFETY: the caller of `submit` lets any thread that polls use the buffers and the operator.
unsafe impl Send for CollArgs {}

impl CollArgs {
    /// A call with no factor, closure, label or shifts.
    #[inline(always)]
    pub fn new(call: Call<'static>, input: *const u8, output: *mut u8) -> Self {
        Self {
            call,
            input,
            output,
            factor: [0; 8],
            combine: None,
            label: Label::default(),
            shifts: &[],
        }
    }

    /// A barrier.
    #[inline]
    pub fn barrier() -> Self {
        let nothing = std::ptr::dangling_mut();
        Self::new(Call::new(Collective::BARRIER, DataType::U8, 0), nothing, nothing)
    }
}

/// A call whose arguments have been validated.
#[derive(Clone, Copy, Debug)]
pub enum Submission {
    /// A collective. On a device its operator is a built-in one.
    Collective(CollArgs),
    /// A send or a receive.
    Transfer(Transfer),
}
