//! The double binary tree that `tree` and `hierarchical` share. Its nodes are groups of ranks, and
//! no group is an inner node of both trees.
//!
//! The buffer is divided into channels, which alternate between the two trees. In each channel, one
//! rank leads each group: it reduces the group's data, represents the group in the tree, and
//! distributes the result. In a rooted call, the root's group is above both trees, and the root
//! leads it.

use oxccl_sdk::{Builder, Call, Collective, Facts, ReduceOp, Source};

use crate::{
    cost::{CallSize, CostTerms},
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
pub(crate) struct DoubleTree<G, M> {
    pub(crate) groups: usize,
    /// The most ranks in a group.
    pub(crate) largest: usize,
    /// Functions that give the group of a rank, and the ranks of a group.
    pub(crate) group_of: G,
    pub(crate) members: M,
}

/// The number of channels: one per rank of the largest group, rounded up to use both trees, unless
/// that would make them tiny.
fn channels(bytes: usize, largest: usize) -> usize {
    largest.next_multiple_of(2).min(bytes / 4096).max(1)
}

/// The cost for `groups` groups, the largest of which has `largest` ranks.
pub(crate) fn cost(
    call: &Call<'_>,
    facts: &Facts<'_>,
    groups: usize,
    largest: usize,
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
    let channels = channels(size.bytes as usize, largest) as f64;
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
    let terms = CostTerms {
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
    terms.seconds(call, facts)
}

impl<G: Fn(usize) -> usize, M: Fn(usize) -> Vec<usize>> DoubleTree<G, M> {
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
        let deepest = self.groups.ilog2() as usize + 2;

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
                false => members[channel % members.len()],
            };
            let depth = std::iter::successors(parent_of(&group), parent_of).count();
            let leader = leader_of(group, &members);
            // Find this rank's parent and children in this channel. A leader's children are the
            // leaders of the child groups and its own group's members. The flag says whether a
            // child sends a partial result instead of its plain input.
            let mut children: Vec<(usize, bool)> = Vec::new();
            let (above, depth) = if rank == leader {
                for child in children_of(group) {
                    let ranks = (self.members)(child);
                    children.push((
                        leader_of(child, &ranks),
                        ranks.len() > 1 || !children_of(child).is_empty(),
                    ));
                }
                children
                    .extend(members.iter().filter(|&&member| member != rank).map(|&m| (m, false)));
                (parent_of(&group).map(|parent| leader_of(parent, &(self.members)(parent))), depth)
            } else {
                (Some(leader), depth + 1)
            };

            let input = plan.input().part(channel, channels);
            let output = plan.output().part(channel, channels);

            // Phase 1: reduce up the tree. Deeper ranks lag less, so that they work on later chunks
            // while their parents work on earlier ones.
            if call.collective != Collective::BROADCAST {
                plan.lag(deepest - depth);
                let partial = partials::scratch(plan, input.len());
                let theirs = |&(peer, is_partial): &(usize, bool)| match is_partial {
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
