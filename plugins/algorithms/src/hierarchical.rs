//! Inside each host, across hosts by double binary trees, and inside again.
//!
//! Cost: log H (α + 2Cβ) + Bβ on the network for H hosts, twice that for all-reduce, however many
//! ranks each host has. The ranks of a host share the work, a lane of the buffer each. It needs a
//! commutative operator, several hosts, and several ranks on one of them.

use oxccl_sdk::{Algorithm, Builder, Call, Facts};

use crate::forest::{self, Forest};

pub(crate) struct Hierarchical;

impl Algorithm for Hierarchical {
    fn name(&self) -> &'static str {
        "hierarchical"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (hosts @ 2.., largest @ 2..) = (facts.host_count(), facts.most_per_host()) else {
            return None;
        };
        forest::cost(call, facts, hosts, largest)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let facts = plan.facts();
        let group_of = |rank: usize| facts.hosts()[rank] as usize;
        let members = |host| (0..facts.size()).filter(|&rank| group_of(rank) == host).collect();
        let (groups, largest) = (facts.host_count(), facts.most_per_host());
        Forest { groups, largest, group_of, members }.plan(plan);
    }
}
