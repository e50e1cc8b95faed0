//! Checks a call's arguments, so that the engine can trust its pointers and lengths.
//!
//! This module is inlined into the caller, where most checks fold away. That only works while the
//! arguments stay in registers, so no code here takes their address: errors are formatted from
//! copies.

use std::{fmt::Display, ptr::NonNull};

use oxccl_abi::{Call, Collective, DataType, ReduceOp, Shape};
use oxccl_engine::{CollArgs, Combine, Submission, Transfer};
use oxccl_link::MAX_REDUCED_ELEMENT;
use oxccl_reduce::{Isa, Kernel};

use crate::{Error, Result};

/// The largest element that can be moved.
const MAX_ELEMENT: usize = u16::MAX as usize;

/// A user's buffer, as an address and a length in elements.
#[derive(Clone, Copy)]
pub(crate) struct BufferView {
    pub(crate) address: *mut u8,
    pub(crate) len: usize,
}

/// Builds the error for an invalid argument of `call`. It is cold, so that formatting the `problem`
/// stays off the fast path.
#[cold]
#[inline(never)]
pub(crate) fn invalid(call: impl Display, problem: impl FnOnce() -> String) -> Error {
    Error::invalid(format!("{call}: {}", problem()))
}

#[inline(always)]
fn check_rank(call: impl Display, role: &str, rank: usize, size: usize) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(invalid(call, move || {
        format!("the {role} is {rank}, but the communicator has ranks 0 to {}", size - 1)
    }))
}

#[inline(always)]
fn check_element(call: impl Display, element_size: usize, largest: usize) -> Result<()> {
    if (1..=largest).contains(&element_size) {
        return Ok(());
    }
    Err(invalid(call, move || {
        format!(
            "an element has {element_size} bytes, and must have 1 to {largest}; use smaller \
             elements, or a serde value"
        )
    }))
}

#[inline(always)]
pub(crate) fn check_kernel(call: Collective, data_type: DataType, op: ReduceOp) -> Result<()> {
    if op == ReduceOp::SUM && data_type.size().is_some() {
        return Ok(());
    }
    // Every instruction set has the same kernels, and the portable one needs no detection.
    match Kernel::with_isa(Isa::Portable, data_type, op) {
        Ok(_) => Ok(()),
        Err(why) => Err(invalid(call, move || why.to_string())),
    }
}

/// Refuses the average in a scan, because the executors divide by the number of all ranks.
#[inline(always)]
pub(crate) fn check_scan_operator(call: Collective, op: ReduceOp) -> Result<()> {
    if !call.is_scan() || op != ReduceOp::AVERAGE {
        return Ok(());
    }
    Err(invalid(call, || {
        "a scan has no average; use the sum, and divide by the number of ranks in the prefix".into()
    }))
}

pub(crate) fn transfer(transfer: Transfer, size: usize) -> Result<Submission> {
    let call = if transfer.sends { "send" } else { "recv" };
    check_rank(call, "peer", transfer.peer, size)?;
    check_element(call, transfer.element_size, MAX_ELEMENT)?;
    Ok(Submission::Transfer(transfer))
}

/// A collective's arguments as the user passed them.
pub(crate) struct Arguments<'a> {
    /// The call, before its count or counts are filled in.
    pub(crate) call: Call<'static>,
    pub(crate) input: BufferView,
    /// `None` for an in-place call.
    pub(crate) output: Option<BufferView>,
    /// The counts of the input and of the output.
    pub(crate) counts: [&'a [usize]; 2],
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Arguments<'_> {
    #[inline(always)]
    pub(crate) fn prepare(
        self,
        factor: [u8; 8],
        combine: Option<NonNull<dyn Combine>>,
    ) -> Result<Submission> {
        let Self { mut call, input, rank, size, counts, .. } = self;
        let collective = call.collective;
        check_rank(collective, "root", call.root, size)?;
        let largest = if collective.reduces() { MAX_REDUCED_ELEMENT } else { MAX_ELEMENT };
        check_element(collective, call.element_size, largest)?;
        check_scan_operator(collective, call.op)?;
        if matches!(call.op, ReduceOp::BIT_AND | ReduceOp::BIT_OR | ReduceOp::BIT_XOR) {
            check_kernel(collective, call.data_type, call.op)?;
        }

        // Derive the count from the buffers' lengths. In place, a one-block side of the call points
        // at this rank's block of the single buffer.
        let shapes = [call.input_shape(rank), call.output_shape(rank)];
        let (input, output) = if let Some(output) = self.output {
            call.count = self.count_out_of_place(shapes, [input.len, output.len])?;
            (input.address, output.address)
        } else {
            let (start, count) = self.own_block()?;
            call.count = count;
            call.in_place = true;
            let own = input.address.wrapping_add(start * call.element_size);
            let address = |shape| if shape == Shape::OneBlock { own } else { input.address };
            (address(shapes[0]), address(shapes[1]))
        };
        let used = |shape: Shape, counts: &[usize]| {
            let counts = if shape == Shape::BlockPerRank { counts } else { &[] };
            // SAFETY: only the lifetime changes. The caller of `Engine::submit` guarantees that the
            // counts outlive the call.
            unsafe { &*std::ptr::from_ref(counts) }
        };
        let call = call.with_counts(used(shapes[0], counts[0]), used(shapes[1], counts[1]));
        Ok(Submission::Collective(CollArgs {
            factor,
            combine,
            ..CollArgs::new(call, input, output)
        }))
    }

    /// The size of this rank's block in an out-of-place call. Both buffers must agree on it.
    #[inline(always)]
    fn count_out_of_place(&self, shapes: [Shape; 2], lens: [usize; 2]) -> Result<usize> {
        const NAMES: [&str; 2] = ["input", "output"];
        let input = self.own_count(NAMES[0], shapes[0], lens[0], self.counts[0])?;
        let output = self.own_count(NAMES[1], shapes[1], lens[1], self.counts[1])?;
        match (input, output) {
            (Some(input), Some(output)) if input != output => {
                Err(invalid(self.call.collective, move || {
                    let describe = |side: usize, count: usize| match shapes[side] {
                        Shape::OneBlock => format!("the {} has {count} elements", NAMES[side]),
                        _ => format!(
                            "the {} has {} elements, {count} of them this rank's",
                            NAMES[side], lens[side]
                        ),
                    };
                    format!("{}, but {}", describe(0, input), describe(1, output))
                }))
            }
            _ => Ok(input.or(output).unwrap_or(0)),
        }
    }

    /// The size of this rank's block in a buffer, or `None` if this rank does not use the buffer.
    #[inline(always)]
    fn own_count(
        &self,
        buffer: &str,
        shape: Shape,
        len: usize,
        counts: &[usize],
    ) -> Result<Option<usize>> {
        Ok(match shape {
            Shape::Unused => None,
            Shape::OneBlock => Some(len),
            Shape::BlockPerRank => Some(self.block(buffer, len, counts)?.1),
        })
    }

    /// The offset and size of this rank's block in the buffer of an in-place call.
    #[inline(always)]
    fn own_block(&self) -> Result<(usize, usize)> {
        match self.call.collective {
            Collective::ALL_REDUCE
            | Collective::REDUCE
            | Collective::BROADCAST
            | Collective::SCAN
            | Collective::EXSCAN => Ok((0, self.input.len)),
            _ => self.block("buffer", self.input.len, self.counts[0]),
        }
    }

    /// The offset and size of this rank's block in a buffer that has a block for each rank.
    #[inline(always)]
    fn block(&self, buffer: &str, len: usize, counts: &[usize]) -> Result<(usize, usize)> {
        let Self { call: Call { collective, .. }, rank, size, .. } = *self;
        let total = move || counts.iter().map(|&count| count as u128).sum::<u128>();
        if !collective.is_uneven() && len.is_multiple_of(size) {
            return Ok((len / size * rank, len / size));
        } else if collective.is_uneven() && counts.len() == size && total() == len as u128 {
            return Ok((counts[..rank].iter().sum(), counts[rank]));
        }
        Err(invalid(collective, move || {
            if !collective.is_uneven() {
                format!("the {buffer} has {len} elements, which do not divide among {size} ranks")
            } else if counts.len() != size {
                let given = counts.len();
                format!("the {buffer} has {given} counts, and needs one for each of {size} ranks")
            } else {
                format!("the {buffer} has {len} elements, but its counts sum to {}", total())
            }
        }))
    }
}
