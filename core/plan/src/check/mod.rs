//! Proves that the plans of all ranks, together, carry out a collective.

mod expr;
mod machine;
mod races;
mod results;

use std::cell::Cell;

use oxccl_abi::{Call, Plan};

use crate::{Layout, Malformed, validate};

/// What is wrong with a set of plans.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Flaw {
    #[error("rank {rank}'s plan is malformed: {why}")]
    Malformed { rank: usize, why: Malformed },
    #[error("on rank {rank}, steps {first} and {second} touch the same elements in no fixed order")]
    Race { rank: usize, first: usize, second: usize },
    #[error("deadlock: {}", stuck.iter().map(|(r, s)| format!("rank {r} waits at step {s}")).collect::<Vec<_>>().join(", "))]
    Deadlock { stuck: Vec<(usize, usize)> },
    #[error("rank {from} sends a message that rank {to} never receives")]
    Unreceived { from: usize, to: usize },
    #[error("step {step} of rank {rank} {what}")]
    Step { rank: usize, step: usize, what: String },
    #[error("element {element} of rank {rank}'s output {what}")]
    Output { rank: usize, element: usize, what: String },
    #[error("ranks 0 and {rank} compute element {element} in different orders")]
    Diverges { rank: usize, element: usize },
    #[error("rank {rank} can leave the barrier before rank {absent} enters it")]
    EarlyExit { rank: usize, absent: usize },
    #[error("the plans are too large to check")]
    OverBudget,
}

/// The work that a check may still do, where looking at one step or comparing two operands is 1.
pub(crate) struct Budget(Cell<usize>);

impl Budget {
    pub(crate) fn new(work: usize) -> Self {
        Self(Cell::new(work))
    }

    fn unlimited() -> Self {
        Self::new(usize::MAX)
    }

    fn spend(&self, work: usize) {
        self.0.set(self.0.get().saturating_sub(work));
    }

    fn check(&self) -> Result<(), Flaw> {
        if self.0.get() == 0 { Err(Flaw::OverBudget) } else { Ok(()) }
    }
}

/// What is proved of a reduction's bits, beyond their being the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bits {
    Any,
    RoundedOnce,
    Reproducible,
}

/// Runs each rank's plan for its call on symbols, with no more buffering than links promise.
///
/// It proves that no step races another, that nothing deadlocks, that every output holds exactly
/// the right inputs, and that all ranks of an all-reduce hold the same expression, brackets and
/// roundings included. Steps never wait on a choice, so one run stands for every schedule.
///
/// # Panics
/// If there is not one plan for each call.
pub fn check(calls: &[Call<'_>], plans: &[Plan]) -> Result<(), Flaw> {
    prove(calls, plans, Bits::Any, &Budget::unlimited())
}

/// As [`check`], and proves too that a reduction of narrow floats rounds no partial result.
pub fn check_rounded_once(calls: &[Call<'_>], plans: &[Plan]) -> Result<(), Flaw> {
    prove(calls, plans, Bits::RoundedOnce, &Budget::unlimited())
}

/// As [`check`], and proves too that a reduction brackets the ranks pairwise and rounds only once,
/// so that its bits depend on the inputs alone.
pub fn check_reproducible(calls: &[Call<'_>], plans: &[Plan]) -> Result<(), Flaw> {
    prove(calls, plans, Bits::Reproducible, &Budget::unlimited())
}

pub(crate) fn prove(
    calls: &[Call<'_>],
    plans: &[Plan],
    bits: Bits,
    budget: &Budget,
) -> Result<(), Flaw> {
    assert_eq!(calls.len(), plans.len(), "one plan for each call");
    let size = calls.len();
    let layouts: Vec<Layout> = (0..size).map(|r| Layout::new(&calls[r], r, size)).collect();
    for (rank, plan) in plans.iter().enumerate() {
        validate(plan, &calls[rank], rank, size).map_err(|why| Flaw::Malformed { rank, why })?;
        // The search for races compares every two local operands.
        let operands = plan.steps.iter().flat_map(|step| step.inputs.iter().chain([&step.output]));
        let local = operands.filter(|operand| operand.peer().is_none()).count();
        budget.spend(local.max(plan.steps.len()).saturating_pow(2) / 2);
        budget.check()?;
        if let Some((first, second)) = races::find(plan, &layouts[rank]) {
            return Err(Flaw::Race { rank, first, second });
        }
    }
    let mut machine = machine::Machine::new(calls, plans, &layouts, budget);
    machine.run()?;
    results::verify(&mut machine, calls, &layouts, bits)
}

/// A set of small numbers.
#[derive(Clone, Debug, Default)]
struct Set(Vec<u64>);

impl Set {
    fn of(member: usize) -> Self {
        let mut words = vec![0; member / 64];
        words.push(1 << (member % 64));
        Self(words)
    }

    fn contains(&self, member: usize) -> bool {
        self.0.get(member / 64).is_some_and(|word| word >> (member % 64) & 1 == 1)
    }

    fn extend(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(mine, theirs)| *mine |= theirs);
    }

    fn first_common(&self, other: &Self) -> Option<usize> {
        let common = self.0.iter().zip(&other.0).map(|(a, b)| a & b);
        common.enumerate().find(|w| w.1 != 0).map(|(i, w)| i * 64 + w.trailing_zeros() as usize)
    }

    fn first_missing(&self, below: usize) -> Option<usize> {
        (0..below).find(|&member| !self.contains(member))
    }
}
