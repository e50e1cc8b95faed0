//! The trait for collective algorithms.

use crate::{Builder, Call, Facts};

/// An algorithm for some collectives. Its methods must be pure functions. Every rank calls them
/// independently, and all ranks must reach the same choice and get plans that match.
pub trait Algorithm: Send + Sync {
    /// The name by which users select the algorithm.
    fn name(&self) -> &'static str;

    /// Whether [`Self::cost`] is asked about [scans](crate::Collective::is_scan). An algorithm must
    /// opt in, because a `cost` that accepts every reduction may have been written without them.
    fn supports_scans(&self) -> bool {
        false
    }

    /// The predicted time in seconds, or `None` if the algorithm does not support the call. The
    /// cheapest algorithm runs. `call` holds only [the arguments that all ranks
    /// share](Call::shared).
    ///
    /// Return `None` for [`ReduceOp::ORDERED`](crate::ReduceOp::ORDERED) unless the plans combine
    /// the ranks from left to right, since that operator's operands must not be swapped.
    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64>;

    /// How many ranks of the busiest host share that host's traffic with other hosts. A rank may
    /// have only some of its host's adapters, so [`Self::cost`] finds in [`Facts::far`] only the
    /// bandwidth that this many ranks reach. The default is all the ranks of a host.
    fn ranks_on_network(&self, _call: &Call<'_>, facts: &Facts<'_>) -> usize {
        facts.most_per_host()
    }

    /// Whether the plans for this reduction combine the ranks pairwise, as [`Builder::reduce`]
    /// does, and keep partial results wide. Only such an algorithm runs in reproducible mode.
    fn keeps_order(&self, _call: &Call<'_>, _facts: &Facts<'_>) -> bool {
        false
    }

    /// Writes one rank's steps for a call that [`Self::cost`] accepted. The messages must not
    /// depend on whether the call is in place, since ranks may differ in that.
    fn plan(&self, plan: &mut Builder<'_>);

    /// Replaces [`Self::cost`] where the ranks of a host are in several *domains*, which are shared
    /// caches or NUMA nodes. `domains` describes the same ranks with each domain as a host: its
    /// `near` link is within a domain, and its `far` link is `facts.near`, between a host's
    /// domains.
    fn cost_with_domains(
        &self,
        call: &Call<'_>,
        facts: &Facts<'_>,
        _domains: &Facts<'_>,
    ) -> Option<f64> {
        self.cost(call, facts)
    }

    /// Replaces [`Self::plan`] for a call that [`Self::cost_with_domains`] accepted.
    fn plan_with_domains(&self, plan: &mut Builder<'_>, _domains: &Facts<'_>) {
        self.plan(plan);
    }
}
