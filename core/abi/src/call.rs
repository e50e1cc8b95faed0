//! One rank's call of a collective, and the facts that all ranks agreed at start.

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
    /// Elements in this rank's own block; for all-reduce, reduce and broadcast, in the buffer.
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

    /// The same call with the counts of an uneven collective.
    #[inline]
    pub fn with_counts<'b>(self, input: &'b [usize], output: &'b [usize]) -> Call<'b> {
        let Self { collective, data_type, op, in_place, element_size, root, count, .. } = self;
        let (input_counts, output_counts) = (input.into(), output.into());
        Call {
            collective,
            data_type,
            op,
            in_place,
            element_size,
            root,
            count,
            input_counts,
            output_counts,
        }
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

    /// The part of the call that is the same on every rank.
    pub fn shared(&self) -> Self {
        let count = if self.collective.is_uneven() { 0 } else { self.count };
        let call = Self { in_place: false, count, ..*self };
        if self.collective.counts_are_shared() { call } else { call.with_counts(&[], &[]) }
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
    /// Not at all.
    Unused,
    /// As one block of [`Call::count`] elements.
    OneBlock,
    /// As a block for each rank, end to end in rank order.
    BlockPerRank,
}

/// What all ranks of a communicator agreed at start. With the shared part of a call, it is all
/// that may steer the choice of algorithm and the messages that a plan sends.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Facts<'a> {
    hosts: RSlice<'a, u32>,
    /// Whether all ranks are expected to share memory.
    pub shared_memory: bool,
    /// Seconds from sending an empty message to its arrival, on the slowest kind of link in use.
    pub latency: f64,
    /// Seconds that a rank spends on sending or receiving one message, whatever its size.
    pub overhead: f64,
    /// Bytes a second that a rank can send, and receive, on that kind of link.
    pub bandwidth: f64,
    /// The size of chunk in which a pipelined plan does best.
    pub chunk_bytes: usize,
}

impl<'a> Facts<'a> {
    /// Typical figures for ranks placed on `hosts`, one host number a rank.
    pub fn new(hosts: &'a [u32], shared_memory: bool) -> Self {
        let (latency, overhead, bandwidth, chunk_bytes) =
            if shared_memory { (3e-7, 1e-7, 1e10, 64 << 10) } else { (1e-5, 3e-6, 2e9, 512 << 10) };
        Self { hosts: hosts.into(), shared_memory, latency, overhead, bandwidth, chunk_bytes }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    /// Each rank's host, numbered from 0 in order of first appearance.
    pub fn hosts(&self) -> &'a [u32] {
        self.hosts.as_slice()
    }
}
