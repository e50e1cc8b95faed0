//! Finds two steps of one rank that access the same elements with no dependency between them.

use oxccl_abi::{Plan, Step};
use oxccl_plan::{Extent, Layout};

use super::BitSet;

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

    // `waits[step]` holds the steps that `step` waits for, directly or indirectly. A step with few
    // rounds orders nothing in later rounds, so there is one set for each round count, built only
    // from chains of steps that have at least that many rounds.
    let mut waits: Vec<Vec<(usize, BitSet)>> = Vec::new();
    let mut lengths: Vec<usize> = (0..plan.steps.len()).map(rounds).collect();
    lengths.sort_unstable();
    lengths.dedup();
    for (second, step) in plan.steps.iter().enumerate() {
        let reach = |(level, &length): (usize, &usize)| {
            let mut set = BitSet::of(second);
            for &earlier in step.after.iter().filter(|&&earlier| rounds(earlier) >= length) {
                set.extend(&waits[earlier][level].1);
            }
            (length, set)
        };
        let mine: Vec<_> = lengths.iter().enumerate().map(reach).collect();

        // Every earlier step with a conflicting access must be in the set for the rounds that both
        // run.
        for first in 0..second {
            for (a, a_writes) in &accesses[first] {
                for (b, b_writes) in &accesses[second] {
                    if !(*a_writes || *b_writes) || !a.overlaps(b) {
                        continue;
                    }
                    let shared = rounds(first).min(rounds(second));
                    let ordered = mine.iter().any(|(n, set)| *n == shared && set.contains(first));
                    // Rounds overlap in time, so ranges at different offsets touch each other's
                    // elements in different rounds, which no dependency orders.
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
