//! Ways to walk the ranks of a communicator.

use oxccl_sdk::{Builder, Source, Span};

/// The other ranks, starting after this one, so that no rank is everyone's first.
pub(crate) fn others(plan: &Builder<'_>) -> impl DoubleEndedIterator<Item = usize> + use<> {
    let (rank, size) = (plan.rank(), plan.size());
    (1..size).map(move |distance| (rank + distance) % size)
}

/// One source from each rank, in rank order: `own` from this one, a message from each other.
pub(crate) fn everyone(plan: &Builder<'_>, own: Span) -> impl Iterator<Item = Source> + use<> {
    let rank = plan.rank();
    (0..plan.size()).map(move |peer| if peer == rank { own.into() } else { Source::peer(peer) })
}

/// This rank's operand and a peer's, the lower rank's first.
pub(crate) fn in_order(plan: &Builder<'_>, own: Span, peer: usize, theirs: Source) -> [Source; 2] {
    if plan.rank() < peer { [own.into(), theirs] } else { [theirs, own.into()] }
}
