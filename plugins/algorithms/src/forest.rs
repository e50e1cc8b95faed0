//! Two binary trees over groups of ranks, in which no group is inside both: what `tree` and
//! `hierarchical` share.
//!
//! The buffer is cut into lanes, which use the two trees in turn. In each lane one rank leads each
//! group: it takes in the group's data, speaks for it in the tree, and hands the result out. The
//! root's group, where there is a root, sits above both trees, and the root leads it.

use oxccl_sdk::{Builder, Call, Collective, Facts, ReduceOp, Source};

use crate::{
    cost::{Size, Work},
    partials,
};

/// One of the two trees over nodes `0..nodes`. Numbered from 1 in order, a node is as high as its
/// number has trailing zeros; the second tree numbers them so that odd and even swap.
#[derive(Clone, Copy)]
struct Tree {
    nodes: usize,
    second: bool,
}

impl Tree {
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
pub(crate) struct Forest<G, M> {
    pub(crate) groups: usize,
    /// The most ranks in a group.
    pub(crate) largest: usize,
    /// The group of a rank, and the ranks of a group.
    pub(crate) group_of: G,
    pub(crate) members: M,
}

/// A lane for each rank of the largest group, and one for each tree, unless they would be tiny.
fn lanes(bytes: usize, largest: usize) -> usize {
    largest.next_multiple_of(2).min(bytes / 4096).max(1)
}

/// The cost over `groups` groups, of which the `largest` has that many ranks.
pub(crate) fn cost(
    call: &Call<'_>,
    facts: &Facts<'_>,
    groups: usize,
    largest: usize,
) -> Option<f64> {
    let size = Size::of(call, facts);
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
    let (levels, inside) = (f64::from(levels), f64::from(u8::from(largest > 1)));
    let lanes = lanes(size.bytes as usize, largest) as f64;
    // With one tree an inner node carries twice its share, and between two groups half of it.
    let across = bytes
        * if lanes < 2.0 && groups > 2 {
            2.0
        } else if groups == 2 && !rooted {
            0.5
        } else {
            1.0
        };
    // Within a group only inputs and final results travel, and neither is wide.
    let narrow = size.bytes * phases;
    let within =
        inside * narrow * if rooted { largest as f64 - 1.0 } else { 1.0 - 1.0 / largest as f64 };
    let spans_hosts = if largest == 1 { size.per_host.min(2.0) } else { 1.0 };
    let hops = phases * (levels + inside);
    let work = Work {
        hops,
        far_hops: phases * levels.min(size.far_log + size.far),
        messages: phases * (if lanes > 1.0 { 2.0 } else { levels.min(2.0) } + largest as f64 - 1.0),
        pipelined: size.bytes / lanes,
        filling: (hops - 1.0).max(0.0) * levels.clamp(1.0, 2.0),
        moved: within + across / largest as f64,
        crossing: size.far * across * spans_hosts,
        touched: size.reduced,
        fan: levels.clamp(1.0, 3.0),
        average: size.share(),
    };
    work.seconds(call, facts)
}

impl<G: Fn(usize) -> usize, M: Fn(usize) -> Vec<usize>> Forest<G, M> {
    pub(crate) fn plan(&self, plan: &mut Builder<'_>) {
        let (call, rank) = (plan.call(), plan.rank());
        let lanes = lanes(call.bytes(plan.size()), self.largest);
        plan.pipeline(lanes + self.largest + 1);
        let (group, apex) = (
            (self.group_of)(rank),
            call.collective.is_rooted().then(|| (self.group_of)(call.root)),
        );
        let members = (self.members)(group);
        let first = apex.map_or(0, |apex| apex + 1);
        let node_of = |group: usize| (group + self.groups - first) % self.groups;
        let group_at = |node: usize| (node + first) % self.groups;
        let deepest = self.groups.ilog2() as usize + 2;

        for lane in 0..lanes {
            let tree =
                Tree { nodes: self.groups - usize::from(apex.is_some()), second: lane % 2 == 1 };
            let parent_of = |&group: &usize| match Some(group) == apex {
                true => None,
                false => tree.parent(node_of(group)).map(group_at).or(apex),
            };
            let children_of = |group: usize| {
                let nodes = if Some(group) == apex {
                    tree.top().into_iter().collect()
                } else {
                    tree.children(node_of(group))
                };
                nodes.into_iter().map(group_at).collect::<Vec<_>>()
            };
            let leader_of = |group: usize, members: &[usize]| match Some(group) == apex {
                true => call.root,
                false => members[lane % members.len()],
            };
            let depth = std::iter::successors(parent_of(&group), parent_of).count();
            let leader = leader_of(group, &members);
            // Each neighbour in this lane, and for those below, whether they speak for others.
            let mut below: Vec<(usize, bool)> = Vec::new();
            let (above, depth) = if rank == leader {
                for child in children_of(group) {
                    let ranks = (self.members)(child);
                    below.push((
                        leader_of(child, &ranks),
                        ranks.len() > 1 || !children_of(child).is_empty(),
                    ));
                }
                below.extend(members.iter().filter(|&&member| member != rank).map(|&m| (m, false)));
                (parent_of(&group).map(|parent| leader_of(parent, &(self.members)(parent))), depth)
            } else {
                (Some(leader), depth + 1)
            };

            let (input, output) = (plan.input().part(lane, lanes), plan.output().part(lane, lanes));
            if call.collective != Collective::BROADCAST {
                plan.lag(deepest - depth);
                let partial = partials::scratch(plan, input.len());
                let theirs = |&(peer, is_partial): &(usize, bool)| match is_partial {
                    true => partial.like_from(peer),
                    false => Source::peer(peer),
                };
                let sources = below.iter().map(theirs).chain([input.into()]);
                match above {
                    None => plan.finish(sources, output),
                    Some(above) if below.is_empty() => plan.send(input, above),
                    Some(above) => {
                        plan.reduce(sources, partial);
                        plan.send(partial, above);
                    }
                }
            }
            if call.collective != Collective::REDUCE {
                plan.lag(deepest + depth);
                let from_input = call.collective == Collective::BROADCAST && above.is_none();
                let data = if from_input { input } else { output };
                above.inspect(|&above| plan.receive(above, data));
                below.iter().for_each(|&(peer, _)| plan.send(data, peer));
                plan.copy(data, output);
            }
        }
    }
}
