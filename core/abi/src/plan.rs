//! A plan: what one rank does in one collective, as data.

use abi_stable::{StableAbi, std_types::RVec};

use crate::{Action, Place};

/// A send of at most this many bytes, on a link with nothing else in flight, completes before
/// the peer receives it. A plan may count on no other buffering between ranks in host memory.
pub const BUFFERED_BYTES: usize = 4096;

/// The most bytes that travel in one slot of a shared-memory ring, beside their header.
#[doc(hidden)]
pub const INLINE_BYTES: usize = 96;

/// The smallest message that a local peer reads directly from the sender's private buffer. For a
/// smaller message, pinning the pages costs more than a second copy.
#[doc(hidden)]
pub const MIN_DIRECT_READ_BYTES: usize = 512 << 10;

/// The fewest receivers whose direct reads are faster than copies by the sender.
#[doc(hidden)]
pub const MIN_DIRECT_READERS: usize = 3;

/// A step at time `t` starts only when all steps at time `t - ROUNDS_IN_FLIGHT` are complete. Each
/// round in flight has its own copy of the scratch.
pub const ROUNDS_IN_FLIGHT: usize = 4;

/// The most scratch, in bytes over all rounds in flight, that a plan with a built-in operator
/// may use.
pub const SCRATCH_LIMIT: usize = 8 << 20;

/// One rank's part in a collective: a list of steps, run in rounds.
///
/// In round `r` a step works on elements `r * chunk .. (r + 1) * chunk` of its operands, for as
/// many rounds as its count needs and at least one. Operands in the input and output advance
/// with the round; those in scratch do not. A step's time is its round plus its lag. Messages
/// between two ranks are matched in order of time, then of position in the list. That order
/// must pair the nth send to a peer in the list with the nth receive from this rank in the peer's.
///
/// A device runs the steps one at a time in that same order, and may hold as few as 8 messages to a
/// peer before a send waits. A plan must not deadlock that way either.
#[repr(C)]
#[derive(Clone, Debug, PartialEq, Eq, StableAbi)]
pub struct Plan {
    /// The steps.
    pub steps: RVec<Step>,
    /// Elements that a step handles in a round.
    pub chunk: usize,
    /// Elements of scratch, in the call's type, that one round uses.
    pub scratch: usize,
    /// Elements of wide scratch that one round uses.
    pub wide_scratch: usize,
}

/// An action from one or more operands to another. A copy to a peer is a send, a copy from one
/// is a receive, and a reduction with peers among its inputs receives and reduces at once.
#[repr(C)]
#[derive(Clone, Debug, PartialEq, Eq, StableAbi)]
pub struct Step {
    /// What the step does.
    pub action: Action,
    /// What the step reads. A reduction brackets the inputs pairwise: a range of inputs splits at
    /// the largest power of two below its length.
    pub inputs: RVec<Operand>,
    /// What the step writes.
    pub output: Operand,
    /// Elements in each operand, over all rounds.
    pub count: usize,
    /// The pipeline offset: how many rounds late the step runs, so that a deep pipeline need not
    /// fit in the rounds in flight. Steps that share scratch must have the same lag.
    pub lag: usize,
    /// Earlier steps that must finish a round before this one starts the same round.
    pub after: RVec<usize>,
}

/// Where a step reads or writes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Operand {
    /// Which buffer, or a peer.
    pub place: Place,
    /// Whether the elements are f32 instead of the call's narrower float type.
    pub wide: bool,
    /// The first element in the buffer, or the peer's rank.
    pub at: usize,
}

impl Plan {
    /// The number of rounds in which a step of `count` elements takes part.
    pub fn rounds_of(&self, count: usize) -> usize {
        count.div_ceil(self.chunk).max(1)
    }

    /// The number of rounds of the longest step.
    pub fn rounds(&self) -> usize {
        self.rounds_of(self.steps.iter().map(|step| step.count).max().unwrap_or(0))
    }

    /// Bytes of scratch that one round uses.
    pub fn scratch_bytes(&self, element_size: usize) -> usize {
        let wide = self.wide_scratch.saturating_mul(size_of::<f32>());
        self.scratch.saturating_mul(element_size).saturating_add(wide)
    }
}

impl Operand {
    /// The rank that this operand names, if it is a peer.
    pub fn peer(&self) -> Option<usize> {
        (self.place == Place::PEER).then_some(self.at)
    }

    /// Bytes in one element of this operand, in a call whose elements have `element_size`.
    pub fn width(&self, element_size: usize) -> usize {
        if self.wide { size_of::<f32>() } else { element_size }
    }
}
