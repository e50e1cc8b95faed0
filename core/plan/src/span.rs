//! The operands that an algorithm writes steps with.

use std::ops::Range;

use oxccl_abi::{Operand, Place};

/// A range of elements in this rank's input, output or scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(crate) operand: Operand,
    pub(crate) len: usize,
    /// How many of the elements exist at once. Pipelined scratch has room for only one chunk.
    room: usize,
}

impl Span {
    pub(crate) fn new(place: Place, wide: bool, range: Range<usize>) -> Self {
        let operand = Operand { place, wide, at: range.start };
        Self { operand, len: range.len(), room: range.len() }
    }

    /// Scratch of `len` elements, which each round of a plan uses one `chunk` of.
    pub(crate) fn scratch(wide: bool, start: usize, len: usize, chunk: usize) -> Self {
        Self { room: len.min(chunk), ..Self::new(Place::SCRATCH, wide, start..start + len) }
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// The span's position in its buffer.
    pub fn range(self) -> Range<usize> {
        self.operand.at..self.operand.at + self.len
    }

    /// Whether it has no elements. An empty message is still sent.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// A subrange of the span. Scratch in a pipelined plan can be sliced only from its start.
    ///
    /// # Panics
    /// If `range` is not inside the span, or breaks that rule.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} of {}", self.len);
        assert!(
            range.start == 0 || range.is_empty() || range.end <= self.room,
            "`pipeline` allows scratch that is longer than a chunk to be sliced only from its \
             start, and not at {range:?}: take separate scratch for each part"
        );
        let operand = Operand { at: self.operand.at + range.start, ..self.operand };
        Self { operand, len: range.len(), room: range.len().min(self.room) }
    }

    /// Part `index` of `parts` nearly equal ones, of which none is longer than the first. Parts
    /// of a long span start at multiples of 64 elements, so that no two share a cache line.
    pub fn part(self, index: usize, parts: usize) -> Self {
        let unit = if self.len / parts >= 1024 { 64 } else { 1 };
        let units = self.len.div_ceil(unit);
        let start = |i: usize| ((units / parts * i + i.min(units % parts)) * unit).min(self.len);
        self.slice(start(index)..start(index + 1))
    }

    /// The next message from `peer`, with elements as wide as this span's.
    pub fn like_from(self, peer: usize) -> Source {
        Source(Operand { place: Place::PEER, wide: self.operand.wide, at: peer })
    }
}

/// An input of a reduction: a [`Span`], or a message that is reduced as it arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(pub(crate) Operand);

impl Source {
    /// The next message from `peer`, in the call's type.
    pub fn peer(peer: usize) -> Self {
        Self(Operand { place: Place::PEER, wide: false, at: peer })
    }
}

impl From<Span> for Source {
    fn from(span: Span) -> Self {
        Self(span.operand)
    }
}
