//! Merges several rounds of a plan into one.

use oxccl_abi::{Operand, Place, Plan};

/// Multiplies the chunk of a valid plan by `factor`, and scales its scratch offsets to match.
pub(crate) fn merge_rounds(plan: &mut Plan, factor: usize) {
    if factor == 1 {
        return;
    }
    // Collect the scratch operands with their length in one round, sorted by offset.
    let mut operands: Vec<(&mut Operand, usize)> = Vec::new();
    for step in plan.steps.iter_mut() {
        let len = step.count.min(plan.chunk);
        let all = step.inputs.iter_mut().chain([&mut step.output]);
        operands.extend(all.filter(|it| it.place == Place::SCRATCH).map(|it| (it, len)));
    }
    operands.sort_unstable_by_key(|(operand, _)| (operand.wide, operand.at));

    // Overlapping operands form a run. Move each run as a whole, which preserves the overlaps.
    let mut run = (false, 0..0);
    for (operand, len) in operands {
        if operand.wide != run.0 || operand.at >= run.1.end {
            run = (operand.wide, operand.at..operand.at);
        }
        run.1.end = run.1.end.max(operand.at + len);
        operand.at += run.1.start * (factor - 1);
    }
    plan.chunk *= factor;
    plan.scratch *= factor;
    plan.wide_scratch *= factor;
}
