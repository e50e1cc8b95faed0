//! Helpers that list the ranks of a communicator.

use oxccl_sdk::{Builder, Source, Span};

/// The other ranks, starting after this rank, so that they do not all send to the same rank first.
pub(crate) fn other_ranks(plan: &Builder<'_>) -> impl DoubleEndedIterator<Item = usize> + use<> {
    let rank = plan.rank();
    let size = plan.size();
    (1..size).map(move |distance| (rank + distance) % size)
}

/// One source per rank, in rank order: `own` for this rank, and a message from each other rank.
pub(crate) fn all_sources(plan: &Builder<'_>, own: Span) -> impl Iterator<Item = Source> + use<> {
    let rank = plan.rank();
    (0..plan.size()).map(move |peer| if peer == rank { own.into() } else { Source::peer(peer) })
}

/// This rank's operand and a peer's, with the lower rank's first.
pub(crate) fn in_order(plan: &Builder<'_>, own: Span, peer: usize, theirs: Source) -> [Source; 2] {
    if plan.rank() < peer { [own.into(), theirs] } else { [theirs, own.into()] }
}
