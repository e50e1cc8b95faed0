//! Keeps the buffers of a collective registered with the networks for the length of the call.

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{CommInfo, Link, LinkEntry, Links, RawBuf, StableRange};

use crate::{
    CollArgs,
    schedule::{BoundStep, RemoteOperand, Schedule},
};

/// The stable ranges of the running call. It has none unless one of its links may register memory.
#[derive(Default)]
pub(crate) struct CallRanges(Vec<StableRange>);

impl CallRanges {
    /// # Safety
    /// The buffers in `args` must stay valid until [`Self::end`] is called, or this is dropped.
    #[inline]
    pub(crate) unsafe fn begin(
        &mut self,
        args: &CollArgs,
        schedule: &Schedule,
        comm: &CommInfo,
        links: &Links,
    ) {
        let [input, output] = schedule.buffer_bytes;
        if input.max(output) > BUFFERED_BYTES && may_register(schedule, comm, links) {
            for_each_buffer(args, schedule.buffer_bytes, |buffer| {
                // SAFETY: the caller keeps the buffers valid for as long as the ranges.
                self.0.extend(unsafe { StableRange::of_call(buffer) });
            });
        }
    }

    #[inline]
    pub(crate) fn end(&mut self) {
        if !self.0.is_empty() {
            self.0.clear();
        }
    }
}

#[inline(never)]
fn may_register(schedule: &Schedule, comm: &CommInfo, links: &Links) -> bool {
    let may_register = |remote: &RemoteOperand| match &links.entries[remote.link] {
        LinkEntry { link: Link::Shm(_), .. } => false,
        LinkEntry { link: Link::Net(link), .. } => link.may_register(&links.resources),
        // The link may become a private link over a network during the call.
        &LinkEntry { peer, .. } => !comm.shared_memory || comm.hosts[peer] != comm.hosts[comm.rank],
    };
    links.resources.may_register()
        && schedule.steps.iter().flat_map(BoundStep::remotes).any(may_register)
}

/// Visits the contiguous pieces of memory that a call uses.
fn for_each_buffer(args: &CollArgs, sizes: [usize; 2], mut visit: impl FnMut(RawBuf)) {
    let CollArgs { call, shifts, .. } = args;
    let input = RawBuf::new(args.input, sizes[0]);
    let output = RawBuf::new(args.output, sizes[1]);
    let holds = |outer: RawBuf, inner: RawBuf| {
        let offset = inner.start().addr().checked_sub(outer.start().addr());
        offset.is_some_and(|offset| outer.get(offset, inner.size()).is_some())
    };
    if shifts.is_empty() {
        // In place, the smaller buffer is a part of the larger.
        return match (holds(input, output), holds(output, input)) {
            (true, _) => visit(input),
            (_, true) => visit(output),
            _ => [input, output].into_iter().for_each(visit),
        };
    }

    // The memory between shifted blocks is not the call's, and need not exist.
    let buffers = [(input, call.input_counts()), (output, call.output_counts())];
    for (index, (mut rest, counts)) in buffers.into_iter().enumerate() {
        if counts.is_empty() {
            visit(rest);
        }
        for (rank, count) in counts.iter().enumerate() {
            let Some(block) = rest.get(0, count * call.element_size) else { break };
            let shift = shifts.get(index * counts.len() + rank).copied().unwrap_or(0);
            visit(RawBuf::new(block.start().wrapping_offset(shift), block.size()));
            rest = rest.skip(block.size());
        }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_abi::{Call, Collective, DataType};

    use super::*;

    /// The start and the size of each piece of a call whose buffers are at these addresses.
    fn pieces(
        call: Call<'static>,
        [input, output]: [(usize, usize); 2],
        shifts: &'static [isize],
    ) -> Vec<(usize, usize)> {
        let [from, to] = [input.0, output.0].map(std::ptr::without_provenance_mut::<u8>);
        let mut pieces = Vec::new();
        let args = CollArgs { shifts, ..CollArgs::new(call, from, to) };
        for_each_buffer(&args, [input.1, output.1], |it| {
            pieces.push((it.start().addr(), it.size()))
        });
        pieces
    }

    #[test]
    fn a_call_in_place_has_one_piece() {
        let call = Call::new(Collective::ALL_GATHER, DataType::U8, 10);
        assert_eq!(pieces(call, [(110, 10), (100, 30)], &[]), [(100, 30)]);
        assert_eq!(pieces(call, [(100, 30), (120, 10)], &[]), [(100, 30)]);
        assert_eq!(pieces(call, [(130, 10), (100, 30)], &[]), [(130, 10), (100, 30)]);
    }

    #[test]
    fn each_shifted_block_is_a_piece() {
        let call = Call::new(Collective::GATHER_V, DataType::F32, 2).with_counts(&[], &[2, 3]);
        let found = pieces(call, [(100, 8), (1000, 20)], &[0, 0, 500, -8]);
        assert_eq!(found, [(100, 8), (1500, 8), (1000, 12)]);
    }
}
