//! Algorithms: pure functions from a call to a plan.

use abi_stable::{
    sabi_trait,
    std_types::{RBox, ROption, RStr},
};

use crate::{Call, Facts, Outcome, Plan};

/// A way to carry out some collectives.
#[sabi_trait]
pub trait Algorithm: Send + Sync {
    /// The name by which users ask for it.
    fn name(&self) -> RStr<'_>;

    /// The predicted seconds for the shared part of a call, or none if it is not served.
    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Outcome<ROption<f64>>;

    /// Whether its plans for a reduction that it serves keep the reproducible order.
    fn keeps_order(&self, call: &Call<'_>, facts: &Facts<'_>) -> Outcome<bool>;

    /// The plan of `rank`, for a call that has a cost.
    #[sabi(last_prefix_field)]
    fn plan(&self, call: &Call<'_>, facts: &Facts<'_>, rank: usize) -> Outcome<Plan>;
}

/// An [`Algorithm`] from any plugin.
pub type AlgorithmBox = Algorithm_TO<'static, RBox<()>>;
