//! The order in which a device runs a plan: one step at a time, by time and then by position. A
//! step's time is its round plus its lag.
//!
//! The device executor and the checker both take the order from this module.

use oxccl_abi::{Action, Operand, Plan, Step};

/// The most steps in a burst, so that the first message does not wait long for the last.
const MAX_BURST: usize = 16;

/// One step in one round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepRound {
    /// The step's position in the plan.
    pub step: usize,
    /// The round.
    pub round: usize,
}

/// One direction of the link between a rank and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Direction {
    /// The other rank.
    pub peer: usize,
    /// True for messages to the peer, and false for messages from the peer.
    pub sends: bool,
}

/// The messages of a step, in operand order, each with its operand.
pub fn messages(step: &Step) -> impl Iterator<Item = (Direction, &Operand)> {
    let operands = step.inputs.iter().map(|input| (input, false)).chain([(&step.output, true)]);
    operands
        .filter_map(|(operand, sends)| Some((Direction { peer: operand.peer()?, sends }, operand)))
}

/// One more than the last time at which a step of `plan` runs.
pub(crate) fn end_time(plan: &Plan) -> usize {
    plan.steps.iter().map(|step| step.lag + plan.rounds_of(step.count)).max().unwrap_or(0)
}

/// Lists every round of every step of a valid plan in serial order, grouped into bursts. A device
/// waits until all steps of a burst are ready, runs them, and only then signals its peers.
///
/// A burst is one step, or consecutive sends to different peers, or consecutive receives from
/// different peers. These are grouped because a device polls many flags as quickly as one.
pub fn bursts(plan: &Plan) -> Vec<Vec<StepRound>> {
    let copy_direction = |step: usize| {
        let step = &plan.steps[step];
        messages(step).next().filter(|_| step.action == Action::COPY).map(|message| message.0)
    };
    let go_together = |first: usize, second: usize| {
        let directions = copy_direction(first).zip(copy_direction(second));
        directions.is_some_and(|(a, b)| a.sends == b.sends && a.peer != b.peer)
    };
    let mut bursts = Vec::new();
    for time in 0..end_time(plan) {
        let mut burst: Vec<StepRound> = Vec::new();
        for (step, Step { lag, count, .. }) in plan.steps.iter().enumerate() {
            let Some(round) = time.checked_sub(*lag).filter(|&r| r < plan.rounds_of(*count)) else {
                continue;
            };
            if burst.len() == MAX_BURST || !burst.iter().all(|it| go_together(it.step, step)) {
                bursts.push(std::mem::take(&mut burst));
            }
            burst.push(StepRound { step, round });
        }
        if !burst.is_empty() {
            bursts.push(burst);
        }
    }
    bursts
}
