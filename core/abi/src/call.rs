//! One rank's call of a collective.

use abi_stable::{StableAbi, std_types::RSlice};

use crate::{Collective, DataType, ReduceOp};

/// One rank's call of a collective, without its buffers.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Call<'a> {
    /// Which collective.
    pub collective: Collective,
    /// The type of an element.
    pub data_type: DataType,
    /// The operator; [`ReduceOp::SUM`] where the collective takes none.
    pub op: ReduceOp,
    /// Whether this rank's input and output share memory. Ranks may differ in this.
    pub in_place: bool,
    /// Bytes in an element.
    pub element_size: usize,
    /// The root; 0 where the collective takes none.
    pub root: usize,
    /// Elements in this rank's own block; if the call has no blocks, in the buffer.
    pub count: usize,
    input_counts: RSlice<'a, usize>,
    output_counts: RSlice<'a, usize>,
}

impl<'a> Call<'a> {
    /// An out-of-place sum, rooted at rank 0, of `count` elements a block.
    #[inline]
    pub fn new(collective: Collective, data_type: DataType, count: usize) -> Self {
        Self {
            collective,
            data_type,
            op: ReduceOp::SUM,
            in_place: false,
            element_size: data_type.size().unwrap_or(1),
            root: 0,
            count,
            input_counts: RSlice::EMPTY,
            output_counts: RSlice::EMPTY,
        }
    }

    /// The same call, with the per-rank counts of an uneven (`_V`) collective.
    #[inline]
    pub fn with_counts<'b>(self, input: &'b [usize], output: &'b [usize]) -> Call<'b> {
        let Self { op, in_place, element_size, root, .. } = self;
        let (input_counts, output_counts) = (input.into(), output.into());
        let plain = Call::new(self.collective, self.data_type, self.count);
        Call { op, in_place, element_size, root, input_counts, output_counts, ..plain }
    }

    /// Elements in each rank's block of the input, if it has uneven blocks; else empty.
    #[inline]
    pub fn input_counts(&self) -> &'a [usize] {
        self.input_counts.as_slice()
    }

    /// Elements in each rank's block of the output, if it has uneven blocks; else empty.
    #[inline]
    pub fn output_counts(&self) -> &'a [usize] {
        self.output_counts.as_slice()
    }

    /// Whether the call reduces a float narrower than f32, and so keeps partial results in f32.
    pub fn widens(&self) -> bool {
        self.collective.reduces() && self.data_type.is_narrow_float() && !self.op.is_custom()
    }

    /// The part of the call that is the same on every rank.
    pub fn shared(&self) -> Self {
        let count = if self.collective.is_uneven() { 0 } else { self.count };
        let call = Self { in_place: false, count, ..*self };
        if self.collective.counts_are_shared() { call } else { call.with_counts(&[], &[]) }
    }

    /// Bytes in the larger buffer of this [shared](Self::shared) call among `size` ranks, or 0 if
    /// not every rank knows the counts.
    pub fn bytes(&self, size: usize) -> usize {
        let uneven = self.input_counts().iter().chain(self.output_counts());
        let elements = match self.collective {
            Collective::ALL_REDUCE | Collective::REDUCE | Collective::BROADCAST => self.count,
            Collective::SCAN | Collective::EXSCAN => self.count,
            collective if collective.is_uneven() => uneven.fold(0, |a, &b| b.saturating_add(a)),
            _ => self.count.saturating_mul(size),
        };
        elements.saturating_mul(self.element_size)
    }

    /// The shape of `rank`'s input.
    #[inline]
    pub fn input_shape(&self, rank: usize) -> Shape {
        match self.collective.even() {
            Collective::BARRIER => Shape::Unused,
            Collective::BROADCAST | Collective::SCATTER if rank != self.root => Shape::Unused,
            Collective::REDUCE_SCATTER | Collective::SCATTER | Collective::ALL_TO_ALL => {
                Shape::BlockPerRank
            }
            _ => Shape::OneBlock,
        }
    }

    /// The shape of `rank`'s output.
    #[inline]
    pub fn output_shape(&self, rank: usize) -> Shape {
        match self.collective.even() {
            Collective::BARRIER => Shape::Unused,
            Collective::REDUCE | Collective::GATHER if rank != self.root => Shape::Unused,
            Collective::EXSCAN if rank == 0 => Shape::Unused,
            Collective::ALL_GATHER | Collective::GATHER | Collective::ALL_TO_ALL => {
                Shape::BlockPerRank
            }
            _ => Shape::OneBlock,
        }
    }
}

/// How a call uses one of a rank's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The buffer is not used.
    Unused,
    /// The buffer is one block of [`Call::count`] elements.
    OneBlock,
    /// The buffer has a block for each rank, contiguous and in rank order.
    BlockPerRank,
}
