//! Algorithms: pure functions from a call to a plan.

use abi_stable::{
    sabi_trait,
    std_types::{RBox, ROption, RStr},
};

use crate::{Call, Facts, Outcome, Plan};

/// An algorithm for one or more collectives.
#[sabi_trait]
pub trait Algorithm: Send + Sync {
    /// The name that selects the algorithm in `NCCL_ALGO`.
    fn name(&self) -> RStr<'_>;

    /// The predicted seconds for a [shared](Call::shared) call, or none if it is unsupported.
    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Outcome<ROption<f64>>;

    /// Whether the algorithm's plans for this reduction keep the reproducible order.
    fn keeps_order(&self, call: &Call<'_>, facts: &Facts<'_>) -> Outcome<bool>;

    /// The plan of `rank`, for a call that has a cost.
    #[sabi(last_prefix_field)]
    fn plan(&self, call: &Call<'_>, facts: &Facts<'_>, rank: usize) -> Outcome<Plan>;

    /// How many ranks of the busiest host share that host's traffic with other hosts, in the plans
    /// for a [shared](Call::shared) call. `cost` is given only the bandwidth of their adapters.
    fn ranks_on_network(&self, _call: &Call<'_>, facts: &Facts<'_>) -> Outcome<usize> {
        Outcome::ROk(facts.most_per_host())
    }

    /// As `cost`, where hosts have domains. In the second level's facts, each domain is a host.
    fn level_cost(&self, call: &Call<'_>, levels: &[Facts<'_>; 2]) -> Outcome<ROption<f64>> {
        self.cost(call, &levels[0])
    }

    /// As `plan`, for a call that has a cost in those levels.
    fn level_plan(&self, call: &Call<'_>, levels: &[Facts<'_>; 2], rank: usize) -> Outcome<Plan> {
        self.plan(call, &levels[0], rank)
    }
}

/// An [`Algorithm`] from any plugin.
pub type AlgorithmBox = Algorithm_TO<'static, RBox<()>>;
