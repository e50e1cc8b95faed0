//! The checker: proves that the plans of all ranks together perform a collective.

mod expr;
mod interpreter;
mod races;
mod results;
mod scheduler;

use std::{cell::Cell, fmt};

use oxccl_abi::{Call, Plan};
use oxccl_plan::Layout;

use crate::{DeviceLayout, Direction, InvalidPlan, serial::end_time, validate};

/// Why a set of plans failed the check.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum CheckError {
    #[error("rank {rank}'s plan is malformed: {why}")]
    InvalidPlan { rank: usize, why: InvalidPlan },
    #[error("on rank {rank}, steps {first} and {second} touch the same elements in no fixed order")]
    Race { rank: usize, first: usize, second: usize },
    #[error("deadlock: {}", Vec::from_iter(blocked.iter().map(BlockedRank::to_string)).join(", "))]
    Deadlock { blocked: Vec<BlockedRank> },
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

/// Where a rank is blocked in a deadlock.
#[derive(Debug, PartialEq, Eq)]
pub struct BlockedRank {
    /// The rank.
    pub rank: usize,
    /// The first step that the rank cannot run.
    pub step: usize,
    /// If the rank is on a device, the FIFO that blocks this step and therefore all later steps.
    pub fifo: Option<Direction>,
}

impl fmt::Display for BlockedRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} waits at step {}", self.rank, self.step)?;
        match self.fifo {
            Some(Direction { peer, sends: true }) => write!(f, " for a free slot to rank {peer}"),
            Some(Direction { peer, sends: false }) => write!(f, " for a message from rank {peer}"),
            None => Ok(()),
        }
    }
}

/// The work that a check may still do. Examining a step or comparing two operands costs 1.
pub struct WorkBudget(Cell<usize>);

impl WorkBudget {
    /// A budget of `work` units.
    pub fn new(work: usize) -> Self {
        Self(Cell::new(work))
    }

    fn unlimited() -> Self {
        Self::new(usize::MAX)
    }

    fn spend(&self, work: usize) {
        self.0.set(self.0.get().saturating_sub(work));
    }

    fn check(&self) -> Result<(), CheckError> {
        if self.0.get() == 0 { Err(CheckError::OverBudget) } else { Ok(()) }
    }
}

/// What the checker must prove about a reduction's bits, besides their being equal on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    /// Nothing more.
    Any,
    /// A reduction of narrow floats rounds no partial result.
    RoundedOnce,
    /// A reduction combines the ranks pairwise and rounds only once, so that its bits depend only
    /// on the inputs.
    Reproducible,
}

/// Runs each rank's plan symbolically, with no more buffering than links guarantee. With `devices`,
/// each rank follows the rules of its own executor, and `plans` must be the plans that the chooser
/// produces for those devices.
///
/// A pass proves that no two steps race, that nothing deadlocks, and that every output holds
/// exactly the right inputs. For an all-reduce it also proves that all ranks hold the same
/// expression, including its order of operations and its roundings. The steps that a step waits for
/// are fixed, so one run covers every schedule.
///
/// # Panics
/// If `calls` and `plans` differ in length.
pub fn check(
    calls: &[Call<'_>],
    plans: &[Plan],
    guarantee: Guarantee,
    devices: Option<&DeviceLayout>,
) -> Result<(), CheckError> {
    check_within(calls, plans, guarantee, devices, &WorkBudget::unlimited())
}

/// Like [`check`], but gives up when the `budget` is spent.
pub fn check_within(
    calls: &[Call<'_>],
    plans: &[Plan],
    guarantee: Guarantee,
    devices: Option<&DeviceLayout>,
    budget: &WorkBudget,
) -> Result<(), CheckError> {
    assert_eq!(calls.len(), plans.len(), "one plan for each call");
    let size = calls.len();
    let layouts: Vec<Layout> = (0..size).map(|r| Layout::new(&calls[r], r, size)).collect();

    // Check each plan by itself: it must be well formed and free of races.
    for (rank, plan) in plans.iter().enumerate() {
        let validity = match devices {
            Some(devices) => devices.validate(plan, &calls[rank], rank),
            None => validate(plan, &calls[rank], rank, size),
        };
        validity.map_err(|why| CheckError::InvalidPlan { rank, why })?;
        if devices.is_some_and(|devices| devices.on_device()[rank]) {
            // Putting the steps in serial order examines every step at every time.
            budget.spend(end_time(plan).saturating_mul(plan.steps.len()));
        }
        // The search for races compares every two local operands.
        let operands = plan.steps.iter().flat_map(|step| step.inputs.iter().chain([&step.output]));
        let local = operands.filter(|operand| operand.peer().is_none()).count();
        budget.spend(local.max(plan.steps.len()).saturating_pow(2) / 2);
        budget.check()?;
        if let Some((first, second)) = races::find(plan, &layouts[rank]) {
            return Err(CheckError::Race { rank, first, second });
        }
    }

    // Run the plans together, then compare the outputs with the collective's definition.
    let mut interpreter = interpreter::Interpreter::new(calls, plans, &layouts, devices, budget);
    interpreter.run()?;
    results::verify(&mut interpreter, calls, &layouts, guarantee)
}

/// A set of small integers.
#[derive(Clone, Debug, Default)]
struct BitSet(Vec<u64>);

impl BitSet {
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
