//! Finds steps of one rank that conflict without waiting for each other.

use oxccl_abi::{Plan, Step};
use oxccl_plan::{Extent, Layout};

use super::Set;

/// The first pair of steps that race, if any.
pub(super) fn find(plan: &Plan, layout: &Layout) -> Option<(usize, usize)> {
    let accesses = |step: &Step| -> Vec<(Extent, bool)> {
        let operands = step.inputs.iter().map(|o| (*o, false)).chain([(step.output, true)]);
        let extent = |(o, writes)| Some((layout.extent(o, step.count, plan.chunk)?, writes));
        operands.filter_map(extent).collect()
    };
    let accesses: Vec<_> = plan.steps.iter().map(accesses).collect();
    let rounds = |step: usize| plan.rounds_of(plan.steps[step].count);
    let looped = plan.rounds() > 1;

    // The steps that each one waits for, directly or not. A step that runs out of rounds passes
    // no order on in the later ones, so a chain counts only through steps that last.
    let mut waits: Vec<Vec<(usize, Set)>> = Vec::new();
    let mut lengths: Vec<usize> = (0..plan.steps.len()).map(rounds).collect();
    lengths.sort_unstable();
    lengths.dedup();
    for (second, step) in plan.steps.iter().enumerate() {
        let reach = |(level, &length): (usize, &usize)| {
            let mut set = Set::of(second);
            for &earlier in step.after.iter().filter(|&&earlier| rounds(earlier) >= length) {
                set.extend(&waits[earlier][level].1);
            }
            (length, set)
        };
        let mine: Vec<_> = lengths.iter().enumerate().map(reach).collect();
        for first in 0..second {
            for (a, a_writes) in &accesses[first] {
                for (b, b_writes) in &accesses[second] {
                    if !(*a_writes || *b_writes) || !a.overlaps(b) {
                        continue;
                    }
                    let shared = rounds(first).min(rounds(second));
                    let ordered = mine.iter().any(|(n, set)| *n == shared && set.contains(first));
                    // Rounds overlap, so a shifted range meets another round's elements.
                    let shifted = looped
                        && match a.memory.is_scratch() {
                            true => plan.steps[first].lag != step.lag,
                            false => a.range.start != b.range.start,
                        };
                    if !ordered || shifted {
                        return Some((first, second));
                    }
                }
            }
        }
        waits.push(mine);
    }
    None
}
