//! Proves that the plans of all ranks, together, carry out a collective.

mod expr;
mod machine;
mod races;
mod results;
mod scheduler;

use std::{cell::Cell, fmt};

use oxccl_abi::{Call, Plan};
use oxccl_plan::Layout;

use crate::{Channel, Devices, Malformed, serial::end_time, validate};

/// What is wrong with a set of plans.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Flaw {
    #[error("rank {rank}'s plan is malformed: {why}")]
    Malformed { rank: usize, why: Malformed },
    #[error("on rank {rank}, steps {first} and {second} touch the same elements in no fixed order")]
    Race { rank: usize, first: usize, second: usize },
    #[error("deadlock: {}", Vec::from_iter(stuck.iter().map(Stuck::to_string)).join(", "))]
    Deadlock { stuck: Vec<Stuck> },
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

/// Where a rank stands in a deadlock.
#[derive(Debug, PartialEq, Eq)]
pub struct Stuck {
    /// The rank.
    pub rank: usize,
    /// The first step that it cannot run.
    pub step: usize,
    /// If the rank is on a device, the pipe that holds up that step and so all later ones.
    pub pipe: Option<Channel>,
}

impl fmt::Display for Stuck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} waits at step {}", self.rank, self.step)?;
        match self.pipe {
            Some(Channel { peer, sends: true }) => write!(f, " for a free slot to rank {peer}"),
            Some(Channel { peer, sends: false }) => write!(f, " for a message from rank {peer}"),
            None => Ok(()),
        }
    }
}

/// The work that a check may still do, where looking at one step or comparing two operands is 1.
pub struct Budget(Cell<usize>);

impl Budget {
    /// A budget of so much `work`.
    pub fn new(work: usize) -> Self {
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
pub enum Bits {
    /// Nothing more.
    Any,
    /// A reduction of narrow floats rounds no partial result.
    RoundedOnce,
    /// A reduction brackets the ranks pairwise and rounds only once, so that its bits depend on the
    /// inputs alone.
    Reproducible,
}

/// Runs each rank's plan for its call on symbols, with no more buffering than links promise. Where
/// there are `devices`, each rank runs by its own executor's rule, and the plans are those that the
/// chooser gives for them.
///
/// It proves that no step races another, that nothing deadlocks, that every output holds exactly
/// the right inputs, and that all ranks of an all-reduce hold the same expression, brackets and
/// roundings included. Steps never wait on a choice, so one run stands for every schedule.
///
/// # Panics
/// If there is not one plan for each call.
pub fn check(
    calls: &[Call<'_>],
    plans: &[Plan],
    bits: Bits,
    devices: Option<&Devices>,
) -> Result<(), Flaw> {
    check_within(calls, plans, bits, devices, &Budget::unlimited())
}

/// As [`check`], but gives up when the `budget` is spent.
pub fn check_within(
    calls: &[Call<'_>],
    plans: &[Plan],
    bits: Bits,
    devices: Option<&Devices>,
    budget: &Budget,
) -> Result<(), Flaw> {
    assert_eq!(calls.len(), plans.len(), "one plan for each call");
    let size = calls.len();
    let layouts: Vec<Layout> = (0..size).map(|r| Layout::new(&calls[r], r, size)).collect();
    for (rank, plan) in plans.iter().enumerate() {
        let validity = match devices {
            Some(devices) => devices.validate(plan, &calls[rank], rank),
            None => validate(plan, &calls[rank], rank, size),
        };
        validity.map_err(|why| Flaw::Malformed { rank, why })?;
        if devices.is_some_and(|devices| devices.on_device()[rank]) {
            // Putting the steps in serial order looks at each of them at each time.
            budget.spend(end_time(plan).saturating_mul(plan.steps.len()));
        }
        // The search for races compares every two local operands.
        let operands = plan.steps.iter().flat_map(|step| step.inputs.iter().chain([&step.output]));
        let local = operands.filter(|operand| operand.peer().is_none()).count();
        budget.spend(local.max(plan.steps.len()).saturating_pow(2) / 2);
        budget.check()?;
        if let Some((first, second)) = races::find(plan, &layouts[rank]) {
            return Err(Flaw::Race { rank, first, second });
        }
    }
    let mut machine = machine::Machine::new(calls, plans, &layouts, devices, budget);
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
