//! What an engine does besides its work when it has profilers.

use oxccl_abi::{CommProfilerBox, EventMask};
use oxccl_link::Named;

use super::{Engine, RequestId, RequestKind};
use crate::profiling::{Profiling, event_time};

impl Engine {
    /// Gives the communicator's events to `profilers`. No call may have been submitted yet.
    pub fn profile(&mut self, profilers: Vec<Named<CommProfilerBox>>) {
        self.profiling = Profiling::new(profilers);
    }

    /// Whether a profiler wants any of these events.
    pub fn profiles(&self, mask: EventMask) -> bool {
        self.profiling.as_ref().is_some_and(|profiling| profiling.profilers.want(mask))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn poll_profiled(&mut self) -> bool {
        const OF_COLLECTIVES: [EventMask; 2] = [EventMask::CALLS, EventMask::STEPS];
        let is_wanted = |engine: &Self| OF_COLLECTIVES.iter().any(|&mask| engine.profiles(mask));
        let before = (self.collectives.is_busy() && is_wanted(self)).then(event_time);
        let moved = self.poll_unprofiled();

        // The poll may have failed the communicator, after which nothing is wanted.
        let before = before.filter(|_| is_wanted(self));
        let Some(profiling) = self.profiling.as_deref_mut() else { return moved };
        if let Some((before, latest)) = before.zip(self.collectives.latest()) {
            let context = (&self.collectives.planner, &self.context.links);
            profiling.collectives.report(&mut profiling.profilers, before, latest, context);
        }
        profiling.end_transfers(|request_id| {
            let last = match (request_id.0, &self.pieces) {
                (RequestKind::Pieces(number), Some(pieces)) => pieces.last_of(number),
                _ => Some(request_id),
            };
            matches!(last, Some(RequestId(RequestKind::Transfer { slot, .. }))
                if self.tagged.has_outcome(slot))
        });
        moved
    }
}
