//! The rule for spans that overlap in a pipelined plan.

use oxccl_abi::Plan;
use oxccl_plan::{Extent, Layout};

/// One operand's use of memory.
struct Access {
    extent: Extent,
    step: usize,
    writes: bool,
    has_several_rounds: bool,
}

impl Access {
    /// Accesses of one class conflict with the same others.
    fn class(&self) -> usize {
        2 * usize::from(self.writes) + usize::from(self.has_several_rounds)
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes)
            && (self.has_several_rounds || other.has_several_rounds)
            && self.extent.overlaps(&other.extent)
    }
}

/// Two steps whose operands overlap at different offsets, where one writes and one takes several
/// rounds. Every plan is searched before it runs, so this sorts instead of comparing all pairs.
pub(crate) fn find_shifted(plan: &Plan, layout: &Layout) -> Option<(usize, usize)> {
    if plan.rounds() == 1 {
        return None;
    }
    let mut accesses = Vec::new();
    for (index, step) in plan.steps.iter().enumerate().filter(|(_, step)| step.count > 0) {
        let operands = step.inputs.iter().map(|&it| (it, false)).chain([(step.output, true)]);
        accesses.extend(operands.filter_map(|(operand, writes)| {
            let extent = layout.extent(operand, step.count, plan.chunk)?;
            Some(Access {
                extent,
                step: index,
                writes,
                has_several_rounds: step.count > plan.chunk,
            })
        }));
    }
    let start = |access: &Access| (access.extent.memory as usize, access.extent.range.start);
    let end = |access: &Access| (access.extent.memory as usize, access.extent.range.end);
    accesses.sort_by_key(start);

    // Of the accesses that start earlier, only the one of each class that ends last can matter.
    let mut furthest: [Option<&Access>; 4] = [None; 4];
    for aligned in accesses.chunk_by(|a, b| start(a) == start(b)) {
        for access in aligned {
            if let Some(other) = furthest.iter().flatten().find(|it| it.conflicts_with(access)) {
                return Some((other.step.min(access.step), other.step.max(access.step)));
            }
        }
        for access in aligned {
            let of_class = &mut furthest[access.class()];
            if of_class.is_none_or(|other| end(other) < end(access)) {
                *of_class = Some(access);
            }
        }
    }
    None
}
