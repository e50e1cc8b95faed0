//! Works within each host and across hosts in separate steps, so that little data leaves a host,
//! and all of a host's ranks and adapters share it. It needs a commutative operator, several hosts,
//! and several ranks on at least one host.
//!
//! All-reduce, reduce and broadcast reduce within each host, then across hosts with a double binary
//! tree, and then broadcast within each host. Each of a host's ranks leads one channel of the
//! buffer. Cost: log H (α + 2Cβ) + Bβ on the network for H hosts, and twice that for all-reduce,
//! however many ranks each host has. Where a host's ranks are in several domains, these three first
//! work within each domain, so that a domain sends at most 2B bytes however many ranks it has. They
//! then run on one host too.
//!
//! All-gather and reduce-scatter use [a ring for each rail](rail_rings).

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Facts};

use crate::{
    cost::root_or_all_ranks,
    double_tree::{self, DoubleTree},
    rail_rings,
};

pub(crate) struct Hierarchical;

impl Algorithm for Hierarchical {
    fn name(&self) -> &'static str {
        "hierarchical"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let (hosts @ 2.., largest @ 2..) = (facts.host_count(), facts.most_per_host()) else {
            return None;
        };
        match call.collective.even() {
            Collective::ALL_GATHER | Collective::REDUCE_SCATTER => rail_rings::cost(call, facts),
            _ => double_tree::cost(call, facts, hosts, largest, None),
        }
    }

    fn ranks_on_network(&self, call: &Call<'_>, facts: &Facts<'_>) -> usize {
        root_or_all_ranks(call, facts)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        match plan.call().collective.even() {
            Collective::ALL_GATHER => rail_rings::all_gather(plan),
            Collective::REDUCE_SCATTER => rail_rings::reduce_scatter(plan),
            _ => plan_tree(plan, None),
        }
    }

    fn cost_with_domains(
        &self,
        call: &Call<'_>,
        facts: &Facts<'_>,
        domains: &Facts<'_>,
    ) -> Option<f64> {
        let (hosts, largest) = (facts.host_count(), facts.most_per_host());
        double_tree::cost(call, facts, hosts, largest, Some(domains))
            .or_else(|| self.cost(call, facts))
    }

    fn plan_with_domains(&self, plan: &mut Builder<'_>, domains: &Facts<'_>) {
        match plan.call().collective.even() {
            Collective::ALL_GATHER | Collective::REDUCE_SCATTER => self.plan(plan),
            _ => plan_tree(plan, Some(domains)),
        }
    }
}

fn plan_tree(plan: &mut Builder<'_>, domains: Option<&Facts<'_>>) {
    let facts = plan.facts();
    let group_of = |rank: usize| facts.hosts()[rank] as usize;
    let members = |host| (0..facts.size()).filter(|&rank| group_of(rank) == host).collect();
    let groups = facts.host_count();
    let largest =
        domains.map_or(facts.most_per_host(), |it| double_tree::width_with_domains(&facts, it));
    let domains = domains.map(Facts::hosts);
    DoubleTree { groups, largest, group_of, members, domains }.plan(plan);
}
