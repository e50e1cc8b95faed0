//! The rule `algorithm.ranks`: proofs for large jobs, within a limit on the work.

use std::collections::BTreeMap;

use oxccl_abi::{AlgorithmBox, Collective, PluginBox};
use oxccl_verify::{CheckError, Guarantee, WorkBudget, check_within};

use super::{
    AlgorithmCase,
    cases::{self, TestCase},
};
use crate::worker::TestContext;

/// Powers of two, their neighbours and other sizes, beyond those of `algorithm.plans`.
const SAMPLES: [usize; 12] = [24, 31, 32, 33, 64, 65, 100, 128, 257, 512, 1000, 1024];

/// The most operands that the plans of a sample may read, over all ranks.
const MAX_READS: usize = 1 << 17;

/// The work that the checker may do for a sample.
const BUDGET: usize = 1 << 26;

/// Above this many ranks, a sample takes one placement and not all.
const MAX_RANKS_IN_ALL_PLACEMENTS: usize = 64;

/// The plans of a sample have too many steps to prove quickly.
struct TooLarge;

pub(super) fn prove(context: &TestContext) {
    let algorithms = context.start(PluginBox::algorithms);
    let asked = &context.options.ranks;
    let is_sampled = asked.is_empty();
    let sizes = if is_sampled { &SAMPLES[..] } else { asked };
    let mut proved = 0;
    // The size from which an algorithm's plans for a collective are too large.
    let mut limits = BTreeMap::new();
    for (turn, &size) in sizes.iter().enumerate() {
        for &collective in Collective::ALL {
            let mut placements = cases::among(size, collective);
            if is_sampled && size > MAX_RANKS_IN_ALL_PLACEMENTS {
                placements = vec![placements.swap_remove(turn % placements.len())];
            }
            for (index, mut cases) in placements.into_iter().enumerate() {
                // One type and operator is proved each time, so take them in turn.
                let first = (turn + index) % cases.len();
                cases.rotate_left(first);
                for algorithm in algorithms.iter() {
                    let key = (algorithm.name().as_str(), collective);
                    if limits.contains_key(&key) {
                        continue;
                    }
                    match cases.iter().find_map(|case| prove_case(algorithm, case, is_sampled)) {
                        Some(Ok(())) => proved += 1,
                        Some(Err(TooLarge)) => _ = limits.insert(key, size),
                        None => {}
                    }
                }
            }
        }
    }
    context.note(format!("{proved} calls proved"));
    let mut lowest = BTreeMap::new();
    for ((name, _), size) in limits {
        lowest.entry(name).and_modify(|least| *least = size.min(*least)).or_insert(size);
    }
    if !lowest.is_empty() {
        let limits =
            Vec::from_iter(lowest.iter().map(|(name, size)| format!("{name} from {size}")));
        context.note(format!("long plans need --ranks: {}", limits.join(", ")));
    }
}

/// Proves a case. Returns `None` if the algorithm does not support the case.
fn prove_case(
    algorithm: &AlgorithmBox,
    case: &TestCase,
    is_limited: bool,
) -> Option<Result<(), TooLarge>> {
    let calls = &case.sample.calls();
    let subject = AlgorithmCase { algorithm, case, calls, facts: case.facts() };
    subject.cost()?;
    let mut plans = Vec::new();
    let mut reads = 0;
    for rank in 0..calls.len() {
        let plan = subject.plan(rank);
        let reads_of = |step: &oxccl_abi::Step| plan.rounds_of(step.count) * step.inputs.len();
        reads += plan.steps.iter().map(reads_of).sum::<usize>();
        if is_limited && reads > MAX_READS {
            return Some(Err(TooLarge));
        }
        plans.push(plan);
    }
    let budget = WorkBudget::new(if is_limited { BUDGET } else { usize::MAX });
    match check_within(calls, &plans, Guarantee::RoundedOnce, None, &budget) {
        Ok(()) => Some(Ok(())),
        Err(CheckError::OverBudget) => Some(Err(TooLarge)),
        Err(error) => subject.fail(error),
    }
}
