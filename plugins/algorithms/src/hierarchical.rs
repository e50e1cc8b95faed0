//! Reduces within each host, then across hosts with a double binary tree, then broadcasts within
//! each host.
//!
//! Cost: log H (α + 2Cβ) + Bβ on the network for H hosts, and twice that for all-reduce, however
//! many ranks each host has. A host's ranks share the work, each leading one channel of the buffer.
//! It needs a commutative operator, several hosts, and several ranks on at least one host.

use oxccl_sdk::{Algorithm, Builder, Call, Facts};

use crate::double_tree::{self, DoubleTree};

pub(crate) struct Hierarchical;

impl Algorithm for Hierarchical {
    fn name(&self) -> &'static str {
        "hierarchical"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (hosts @ 2.., largest @ 2..) = (facts.host_count(), facts.most_per_host()) else {
            return None;
        };
        double_tree::cost(call, facts, hosts, largest)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let facts = plan.facts();
        let group_of = |rank: usize| facts.hosts()[rank] as usize;
        let members = |host| (0..facts.size()).filter(|&rank| group_of(rank) == host).collect();
        let groups = facts.host_count();
        let largest = facts.most_per_host();
        DoubleTree { groups, largest, group_of, members }.plan(plan);
    }
}
