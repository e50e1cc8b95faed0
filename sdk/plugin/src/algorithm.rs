//! The trait for collective algorithms.

use crate::{Builder, Call, Facts};

/// A way to carry out some collectives. Its methods must be pure: every rank calls them for
/// itself, and all must reach the same choice and plans that fit together.
pub trait Algorithm: Send + Sync {
    /// The name by which users ask for it.
    fn name(&self) -> &'static str;

    /// The predicted seconds, or `None` for a call that it does not serve. The cheapest algorithm
    /// runs. `call` holds only [what all ranks share](Call::shared).
    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64>;

    /// Whether its plans for a reduction that it serves bracket the ranks pairwise, as
    /// [`Builder::reduce`] does, and keep partial results wide. Only then does it run in
    /// reproducible mode.
    fn keeps_order(&self, _call: &Call<'_>, _facts: &Facts<'_>) -> bool {
        false
    }

    /// Writes one rank's steps for a call that has a cost. Its messages must not depend on
    /// whether the call is in place, since ranks may differ in that.
    fn plan(&self, plan: &mut Builder<'_>);
}
