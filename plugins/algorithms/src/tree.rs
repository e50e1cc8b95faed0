//! The pipelined double binary tree, for all-reduce, and for broadcast and reduce with any root.
//!
//! Cost: log n (α + 2Cβ) + Bβ, and twice that for all-reduce. Half of the buffer goes through each
//! of two trees, and no rank is an inner node of both. It needs a commutative operator.

use oxccl_sdk::{Algorithm, Builder, Call, Facts};

use crate::double_tree::{self, DoubleTree};

pub(crate) struct Tree;

impl Algorithm for Tree {
    fn name(&self) -> &'static str {
        "tree"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        double_tree::cost(call, facts, facts.size(), 1, None)
    }

    fn ranks_on_network(&self, _: &Call<'_>, facts: &Facts<'_>) -> usize {
        // In each tree, one of a host's consecutive ranks has nearly all its links to other hosts.
        if facts.is_contiguous() { 2 } else { facts.most_per_host() }
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let members = |rank| vec![rank];
        DoubleTree {
            groups: plan.size(),
            largest: 1,
            group_of: |rank| rank,
            members,
            domains: None,
        }
        .plan(plan);
    }
}
