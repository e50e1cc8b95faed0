//! Where each rank's block lies in a call's buffers.

use std::ops::Range;

use oxccl_abi::{Call, Operand, Place, Shape};

/// The sizes and blocks of one rank's input and output, in elements.
#[derive(Clone, Debug)]
pub struct Layout {
    input: Blocks,
    output: Blocks,
    /// In place, where the input and the output start in the memory that they share.
    overlay: Option<(usize, usize)>,
}

#[derive(Clone, Debug)]
enum Blocks {
    /// A single block, used for any rank.
    One(usize),
    Even {
        count: usize,
        ranks: usize,
    },
    /// Where each block starts, and where the last ends.
    Uneven(Vec<usize>),
}

impl Blocks {
    fn new(shape: Shape, count: usize, counts: &[usize], ranks: usize) -> Self {
        match shape {
            Shape::Unused => Self::One(0),
            Shape::OneBlock => Self::One(count),
            Shape::BlockPerRank if counts.is_empty() => Self::Even { count, ranks },
            Shape::BlockPerRank => {
                let ends = counts.iter().scan(0, |end, count| {
                    *end += count;
                    Some(*end)
                });
                Self::Uneven(std::iter::once(0).chain(ends).collect())
            }
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::One(count) => *count,
            Self::Even { count, ranks } => count * ranks,
            Self::Uneven(bounds) => bounds[bounds.len() - 1],
        }
    }

    fn block(&self, rank: usize) -> Range<usize> {
        match self {
            Self::One(count) => 0..*count,
            Self::Even { count, .. } => rank * count..(rank + 1) * count,
            Self::Uneven(bounds) => bounds[rank]..bounds[rank + 1],
        }
    }
}

/// A stretch of memory in which operands can overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The input of a call that is not in place.
    Input,
    /// The output, and the input of a call in place.
    Output,
    /// Scratch in the call's type.
    Scratch,
    /// Scratch for wide partial results.
    WideScratch,
}

impl Memory {
    /// The number of variants.
    pub const COUNT: usize = 4;

    /// Whether this is scratch, of which each round has its own copy.
    pub fn is_scratch(self) -> bool {
        matches!(self, Self::Scratch | Self::WideScratch)
    }
}

/// The elements that an operand touches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The memory that holds the elements.
    pub memory: Memory,
    /// The elements' positions in that memory.
    pub range: Range<usize>,
}

impl Extent {
    /// Whether the two share an element.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.memory == other.memory
            && self.range.start.max(other.range.start) < self.range.end.min(other.range.end)
    }
}

impl Layout {
    /// The layout of `rank`'s buffers in a call among `size` ranks. In place, the smaller buffer
    /// is the rank's own block of the larger.
    pub fn new(call: &Call<'_>, rank: usize, size: usize) -> Self {
        let input = Blocks::new(call.input_shape(rank), call.count, call.input_counts(), size);
        let output = Blocks::new(call.output_shape(rank), call.count, call.output_counts(), size);
        let overlay = call.in_place.then(|| {
            let own_input = input.block(rank).start;
            let own_output = output.block(rank).start;
            (own_output.saturating_sub(own_input), own_input.saturating_sub(own_output))
        });
        Self { input, output, overlay }
    }

    /// Elements in the input.
    pub fn input_len(&self) -> usize {
        self.input.len()
    }

    /// Elements in the output.
    pub fn output_len(&self) -> usize {
        self.output.len()
    }

    /// `rank`'s block of the input; all of an input that is one block.
    pub fn input_block(&self, rank: usize) -> Range<usize> {
        self.input.block(rank)
    }

    /// `rank`'s block of the output; all of an output that is one block.
    pub fn output_block(&self, rank: usize) -> Range<usize> {
        self.output.block(rank)
    }

    /// The elements that an operand of `count` elements touches over all rounds; none for a peer.
    pub fn extent(&self, operand: Operand, count: usize, chunk: usize) -> Option<Extent> {
        let (memory, base, len) = match (operand.place, self.overlay) {
            (Place::INPUT, None) => (Memory::Input, 0, count),
            (Place::INPUT, Some((base, _))) => (Memory::Output, base, count),
            (Place::OUTPUT, overlay) => (Memory::Output, overlay.map_or(0, |o| o.1), count),
            (Place::SCRATCH, _) if operand.wide => (Memory::WideScratch, 0, count.min(chunk)),
            (Place::SCRATCH, _) => (Memory::Scratch, 0, count.min(chunk)),
            _ => return None,
        };
        Some(Extent { memory, range: base + operand.at..base + operand.at + len })
    }
}
