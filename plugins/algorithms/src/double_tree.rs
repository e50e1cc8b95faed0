//! The double binary tree that `tree` and `hierarchical` share. Its nodes are groups of ranks, and
//! no group is an inner node of both trees.
//!
//! The buffer is divided into channels, which alternate between the two trees. In each channel, one
//! rank leads each group: it reduces the group's data, represents the group in the tree, and
//! distributes the result. In a rooted call, the root's group is above both trees, and the root
//! leads it.
//!
//! A group whose ranks are in several domains has one more level. One rank leads each domain, and
//! only those ranks exchange data with the group's leader.

use std::collections::{BTreeMap, BTreeSet};

use oxccl_sdk::{Builder, Call, Collective, Facts, ReduceOp, Source};

use crate::{
    cost::{CallSize, CostTerms, context_switch_seconds},
    partials,
};

/// One of the two trees over nodes `0..nodes`. Nodes are numbered in order from 1, and a node's
/// height is the number of trailing zeros in its number. The second tree numbers the nodes so that
/// odd and even swap, which makes the first tree's leaves its inner nodes.
#[derive(Clone, Copy)]
struct BinaryTree {
    nodes: usize,
    second: bool,
}

impl BinaryTree {
    fn number(self, node: usize) -> usize {
        match (self.second, self.nodes % 2) {
            (false, _) => node + 1,
            (true, 0) => self.nodes - node,
            (true, _) => (node + 1) % self.nodes + 1,
        }
    }

    fn node(self, number: usize) -> usize {
        match (self.second, self.nodes % 2) {
            (false, _) => number - 1,
            (true, 0) => self.nodes - number,
            (true, _) => (number + self.nodes - 2) % self.nodes,
        }
    }

    fn top(self) -> Option<usize> {
        Some(self.node(1 << self.nodes.checked_ilog2()?))
    }

    fn parent(self, node: usize) -> Option<usize> {
        let up = |&number: &usize| {
            let bit = 1 << number.trailing_zeros();
            (2 * bit <= self.nodes).then_some((number ^ bit) | bit << 1)
        };
        let mut ancestors = std::iter::successors(Some(self.number(node)), up).skip(1);
        ancestors.find(|&number| number <= self.nodes).map(|number| self.node(number))
    }

    fn children(self, node: usize) -> Vec<usize> {
        let number = self.number(node);
        let mut steps = (0..number.trailing_zeros()).rev().map(|level| 1 << level);
        let left = steps.clone().next().map(|step| number - step);
        let right = steps.find(|step| number + step <= self.nodes).map(|step| number + step);
        left.into_iter().chain(right).map(|number| self.node(number)).collect()
    }
}

/// The groups of a communicator.
pub(crate) struct DoubleTree<'a, G, M> {
    pub(crate) groups: usize,
    /// The most ranks in a group or, with domains, the [`width_with_domains`].
    pub(crate) largest: usize,
    /// Functions that give the group of a rank, and the ranks of a group.
    pub(crate) group_of: G,
    pub(crate) members: M,
    /// Each rank's domain, if groups have several.
    pub(crate) domains: Option<&'a [u32]>,
}

/// A rank that sends its data up to this rank, and whether that is a partial result and not its
/// input.
type Child = (usize, bool);

/// The number of channels: one per rank of the largest group, rounded up to use both trees, unless
/// that would make them tiny.
fn channels(bytes: usize, largest: usize) -> usize {
    largest.next_multiple_of(2).min(bytes / 4096).max(1)
}

/// The most ranks of a host whose data meets in one rank: those of its domain, and a leader of each
/// other domain. A channel for every rank of a large host would leave only tiny chunks of scratch.
pub(crate) fn width_with_domains(facts: &Facts<'_>, domains: &Facts<'_>) -> usize {
    let mut per_host = vec![0; facts.host_count()];
    let places = BTreeSet::from_iter(facts.hosts().iter().zip(domains.hosts()));
    places.into_iter().for_each(|(&host, _)| per_host[host as usize] += 1);
    let most_domains: usize = per_host.into_iter().max().unwrap_or(1);
    (domains.most_per_host() + most_domains - 1).min(facts.most_per_host())
}

/// The cost for `groups` groups, the largest of which has `largest` ranks.
pub(crate) fn cost(
    call: &Call<'_>,
    facts: &Facts<'_>,
    groups: usize,
    largest: usize,
    domains: Option<&Facts<'_>>,
) -> Option<f64> {
    let size = CallSize::of(call, facts);
    let widening = partials::widening(call, &size);
    let (phases, bytes) = match call.collective {
        _ if call.op == ReduceOp::ORDERED || facts.size() == 1 => return None,
        Collective::ALL_REDUCE => (2.0, size.bytes * (widening + 1.0)),
        Collective::REDUCE | Collective::BROADCAST => (1.0, size.bytes * widening),
        _ => return None,
    };
    let rooted = call.collective.is_rooted();
    let levels =
        if rooted { (groups - 1).checked_ilog2().map_or(0, |l| l + 1) } else { groups.ilog2() };
    let levels = f64::from(levels);
    let inside = f64::from(u8::from(largest > 1));
    let width = domains.map_or(largest, |domains| width_with_domains(facts, domains));
    let channels = channels(size.bytes as usize, width) as f64;
    // With only one tree, an inner node carries twice its share. With only two groups, each carries
    // half.
    let between_groups = bytes
        * if channels < 2.0 && groups > 2 {
            2.0
        } else if groups == 2 && !rooted {
            0.5
        } else {
            1.0
        };
    // Within a group, only inputs and final results are sent, and neither is wide.
    let narrow = size.bytes * phases;
    let within_group =
        inside * narrow * if rooted { largest as f64 - 1.0 } else { 1.0 - 1.0 / largest as f64 };
    let spans_hosts = if largest == 1 { size.per_host.min(2.0) } else { 1.0 };
    let hops = phases * (levels + inside);
    let mut terms = CostTerms {
        hops,
        far_hops: phases * levels.min(size.far_log + size.far),
        messages: phases
            * (if channels > 1.0 { 2.0 } else { levels.min(2.0) } + largest as f64 - 1.0),
        pipelined_bytes: size.bytes / channels,
        fill_hops: (hops - 1.0).max(0.0) * levels.clamp(1.0, 2.0),
        sent_bytes: within_group + between_groups / largest as f64,
        inter_host_bytes: size.far * between_groups * spans_hosts,
        local_bytes: size.reduced,
        fan_in: levels.clamp(1.0, 3.0),
        average: size.share(),
        ..CostTerms::NONE
    };
    let Some(domains) = domains else { return terms.seconds(call, facts) };

    // With domains, a rank receives from its domain's ranks in the channels in which it leads that
    // domain, and from the other domains in the channels in which it leads the group.
    let per_domain = domains.most_per_host() as f64;
    let per_group = (width as f64 + 1.0 - per_domain).max(2.0);
    let led = |ranks: f64| if rooted { channels } else { (channels / ranks).ceil() };
    let inner = (per_domain - 1.0) * led(per_domain);
    let outer = (per_group - 1.0) * led(largest as f64);
    let inner_bytes = inner * narrow / channels * facts.near.bandwidth / domains.near.bandwidth;
    terms.messages += phases
        * (inner + outer
            - (largest as f64 - 1.0)
            - if groups == 1 && channels > 1.0 { 2.0 } else { 0.0 });
    terms.sent_bytes =
        inner_bytes + outer * bytes / channels + size.far * between_groups / width as f64;
    Some(
        terms.seconds(call, facts)?
            + phases * (domains.near.latency + context_switch_seconds(facts)),
    )
}

impl<G: Fn(usize) -> usize, M: Fn(usize) -> Vec<usize>> DoubleTree<'_, G, M> {
    /// A rank's place in its own group, in one channel: its parent unless it is the `leader`, its
    /// children, and its distance from the leader.
    fn within_group(
        &self,
        rank: usize,
        leader: usize,
        members: &[usize],
        channel: usize,
    ) -> (Option<usize>, Vec<Child>, usize) {
        let domain_of = |rank: usize| self.domains.map_or(0, |domains| domains[rank]);
        let mut by_domain = BTreeMap::<u32, Vec<usize>>::new();
        members
            .iter()
            .for_each(|&member| by_domain.entry(domain_of(member)).or_default().push(member));
        let leader_of = |ranks: &[usize]| {
            if ranks.contains(&leader) { leader } else { ranks[channel % ranks.len()] }
        };
        let own = by_domain.remove(&domain_of(rank)).expect("a rank is a member of its group");
        let own_leader = leader_of(&own);
        if rank != own_leader {
            return (Some(own_leader), Vec::new(), if own_leader == leader { 1 } else { 2 });
        }
        let neighbours =
            own.iter().filter(|&&member| member != rank).map(|&member| (member, false));
        if rank != leader {
            return (Some(leader), neighbours.collect(), 1);
        }
        let other_leaders = by_domain.values().map(|ranks| (leader_of(ranks), ranks.len() > 1));
        (None, other_leaders.chain(neighbours).collect(), 0)
    }

    pub(crate) fn plan(&self, plan: &mut Builder<'_>) {
        let call = plan.call();
        let rank = plan.rank();
        let channels = channels(call.bytes(plan.size()), self.largest);
        plan.pipeline(channels + self.largest + 1);
        let group = (self.group_of)(rank);
        let root_group = call.collective.is_rooted().then(|| (self.group_of)(call.root));
        let members = (self.members)(group);

        // The root's group is not in the trees, so number the nodes from the group after it.
        let first = root_group.map_or(0, |root_group| root_group + 1);
        let node_of = |group: usize| (group + self.groups - first) % self.groups;
        let group_at = |node: usize| (node + first) % self.groups;
        let deepest = self.groups.ilog2() as usize + 2 + usize::from(self.domains.is_some());

        for channel in 0..channels {
            let tree = BinaryTree {
                nodes: self.groups - usize::from(root_group.is_some()),
                second: channel % 2 == 1,
            };
            let parent_of = |&group: &usize| match Some(group) == root_group {
                true => None,
                false => tree.parent(node_of(group)).map(group_at).or(root_group),
            };
            let children_of = |group: usize| {
                let nodes = if Some(group) == root_group {
                    tree.top().into_iter().collect()
                } else {
                    tree.children(node_of(group))
                };
                nodes.into_iter().map(group_at).collect::<Vec<_>>()
            };
            let leader_of = |group: usize, members: &[usize]| match Some(group) == root_group {
                true => call.root,
                // There are fewer channels than ranks, so spread the leaders over the domains.
                false if self.domains.is_some() => members[channel * members.len() / channels],
                false => members[channel % members.len()],
            };
            let depth = std::iter::successors(parent_of(&group), parent_of).count();
            let leader = leader_of(group, &members);
            // Find this rank's parent and children in this channel. A leader's children are the
            // leaders of the child groups, and then its children in its own group.
            let (parent, own_children, distance) =
                self.within_group(rank, leader, &members, channel);
            let child_leader = |child: usize| {
                let ranks = (self.members)(child);
                (leader_of(child, &ranks), ranks.len() > 1 || !children_of(child).is_empty())
            };
            let child_groups = if rank == leader { children_of(group) } else { Vec::new() };
            let children: Vec<Child> =
                child_groups.into_iter().map(child_leader).chain(own_children).collect();
            let above = parent.or_else(|| {
                parent_of(&group).map(|parent| leader_of(parent, &(self.members)(parent)))
            });
            let depth = depth + distance;

            let input = plan.input().part(channel, channels);
            let output = plan.output().part(channel, channels);

            // Phase 1: reduce up the tree. Deeper ranks lag less, so that they work on later chunks
            // while their parents work on earlier ones.
            if call.collective != Collective::BROADCAST {
                plan.lag(deepest - depth);
                let partial = partials::scratch(plan, input.len());
                let theirs = |&(peer, is_partial): &Child| match is_partial {
                    true => partial.like_from(peer),
                    false => Source::peer(peer),
                };
                let sources = children.iter().map(theirs).chain([input.into()]);
                match above {
                    None => plan.finish(sources, output),
                    Some(parent) if children.is_empty() => plan.send(input, parent),
                    Some(parent) => {
                        plan.reduce(sources, partial);
                        plan.send(partial, parent);
                    }
                }
            }

            // Phase 2: broadcast down the tree, lagging behind the whole reduction.
            if call.collective != Collective::REDUCE {
                plan.lag(deepest + depth);
                let from_input = call.collective == Collective::BROADCAST && above.is_none();
                let data = if from_input { input } else { output };
                above.inspect(|&parent| plan.receive(parent, data));
                children.iter().for_each(|&(peer, _)| plan.send(data, peer));
                plan.copy(data, output);
            }
        }
    }
}
