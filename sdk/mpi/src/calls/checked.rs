//! Runs a collective on buffers that have been checked.

use std::ptr::{self, NonNull};

use oxccl_abi::{Call, Collective, DataType, ReduceOp};
use oxccl_engine::{CollArgs, Combine, has_in_place_layout};
use oxccl_select::Label;

use super::{
    Context,
    buffer::{Blocks, Buffer, Direction, NO_BYTES, Staging},
    scattered::shift_blocks,
};
use crate::failure::Stop;

/// How oxccl is to read packed bytes.
#[derive(Clone, Copy)]
pub(super) struct Elements {
    pub(super) data_type: DataType,
    pub(super) size: usize,
    pub(super) op: ReduceOp,
    /// The closure of a custom `op`.
    pub(super) combine: Option<NonNull<dyn Combine>>,
}

impl Elements {
    /// A call that only moves data moves bytes, so that all ranks make the same plan.
    pub(super) const BYTES: Self =
        Self { data_type: DataType::U8, size: 1, op: ReduceOp::SUM, combine: None };

    /// The elements in `bytes`. A shift is much faster than a division.
    #[inline(always)]
    fn within(self, bytes: usize) -> usize {
        if self.size.is_power_of_two() {
            bytes >> self.size.trailing_zeros()
        } else {
            bytes / self.size
        }
    }
}

/// One rank's part in a collective.
#[derive(Clone, Copy)]
pub(super) struct CheckedCall<'a> {
    pub(super) collective: Collective,
    pub(super) root: usize,
    /// `None` if this rank has no such buffer. The two may overlap in any way.
    pub(super) input: Option<Buffer<'a>>,
    pub(super) output: Option<Buffer<'a>>,
    /// Whether the output is already what it must be, and may be read-only.
    pub(super) keeps_output: bool,
    /// The bytes in this rank's own block.
    pub(super) own_bytes: usize,
    pub(super) elements: Elements,
    pub(super) label: Label,
}

impl Context<'_> {
    /// # Safety
    /// The buffers must have the shapes that the collective gives this rank, and any closure must
    /// be valid.
    #[inline(always)]
    pub(super) unsafe fn run(&mut self, checked: CheckedCall<'_>) -> Result<(), Stop> {
        let CheckedCall {
            collective,
            root,
            input,
            output,
            keeps_output,
            own_bytes,
            elements,
            label,
        } = checked;
        let mut call = Call::new(collective, elements.data_type, elements.within(own_bytes));
        call.element_size = elements.size;
        call.op = elements.op;
        call.root = root;
        let [input_counts, output_counts] = &mut self.backing.state.counts;
        // SAFETY: the vectors are not changed or freed until the next call.
        let counts = unsafe {
            [count(input, elements, input_counts), count(output, elements, output_counts)]
        };

        // Find each buffer's packed bytes, or else its scattered blocks. If the two overlap, and
        // not as in oxccl's calls in place, the smaller needs a copy too.
        let mut from = if let Some(input) = input { input.packed() } else { Some(NO_BYTES) };
        let mut to = if let Some(output) = output { output.packed() } else { Some(NO_BYTES) };
        let mut shifts: &[isize] = &[];
        if !collective.counts_are_shared()
            && from.and(to).is_none()
            && self.options.shifts_blocks
            && let Some(shifted) = shift_blocks(
                [input, output],
                (self.rank(), self.size()),
                &mut self.backing.state.shifts,
            )
        {
            (from, to) = (Some(shifted.input), Some(shifted.output));
            call.in_place = shifted.is_in_place;
            // SAFETY: the vector is not changed or freed until the next call.
            shifts = unsafe { &*ptr::from_ref(self.backing.state.shifts.as_slice()) };
        } else if let (Some(input), Some(output), Some(a), Some(b)) = (input, output, from, to)
            && a.max(b) < a.wrapping_add(input.bytes).min(b.wrapping_add(output.bytes))
        {
            call.in_place =
                has_in_place_layout(&call.with_counts(counts[0], counts[1]), self.rank(), a, b);
            match call.in_place {
                true => {}
                false if input.bytes <= output.bytes => from = None,
                false => to = None,
            }
        }
        if keeps_output && !call.in_place {
            to = None;
        }

        // SAFETY: the caller guarantees the buffers. Each copy has its buffer's bytes, and overlaps
        // nothing.
        unsafe {
            let (mut input_copy, mut output_copy) = (None, None);
            if let (None, Some(input)) = (from, input) {
                let copy = input_copy.insert(Staging::new(input.bytes)?).start();
                self.packer().copy(Direction::Pack, input, copy)?;
                from = Some(copy);
            }
            if let (None, Some(output)) = (to, output) {
                to = Some(output_copy.insert(Staging::new(output.bytes)?).start());
            }
            let (mut from, mut to) = (from.unwrap_or(NO_BYTES), to.unwrap_or(NO_BYTES));

            // A broadcast has one buffer, which oxccl's root treats as both.
            if collective == Collective::BROADCAST {
                from = if input.is_some() { from } else { to };
                to = from;
                call.in_place = true;
            }
            let call = call.with_counts(counts[0], counts[1]);
            self.backing.run(CollArgs {
                combine: elements.combine,
                label,
                shifts,
                ..CollArgs::new(call, from, to)
            })?;
            if let (Some(_), Some(output), false) = (&output_copy, output, keeps_output) {
                self.packer().copy(Direction::Unpack, output, to)?;
            }
        }
        Ok(())
    }
}

/// Fills `room` with the elements in each block of `buffer`, if it has uneven blocks.
///
/// # Safety
/// The result must not be used after `room` has changed.
#[inline(always)]
unsafe fn count(
    buffer: Option<Buffer<'_>>,
    elements: Elements,
    room: &mut Vec<usize>,
) -> &'static [usize] {
    let Some(Buffer { blocks: Blocks::Uneven { counts, ranks, .. }, datatype, .. }) = buffer else {
        return &[];
    };
    let per_item = elements.within(datatype.size);
    room.resize(ranks, 0);
    // SAFETY: a buffer's arrays are valid, and only the lifetime of the result changes.
    unsafe {
        room.iter_mut()
            .enumerate()
            .for_each(|(rank, count)| *count = counts.get(rank) as usize * per_item);
        &*ptr::from_ref(room.as_slice())
    }
}
