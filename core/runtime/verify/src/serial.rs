//! The order in which a device runs a plan: one step at a time, by time and then by position.
//!
//! The device executor and the checker both take the order from here.

use oxccl_abi::{Action, Operand, Plan, Step};

/// The most steps in a burst, so that the first message does not wait long for the last.
const LONGEST_BURST: usize = 16;

/// One step in one round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepRound {
    /// The step's position in the plan.
    pub step: usize,
    /// The round.
    pub round: usize,
}

/// One direction between a rank and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Channel {
    /// The other rank.
    pub peer: usize,
    /// Whether messages go to the peer.
    pub sends: bool,
}

/// The messages of a step in the order of its operands, each with the operand that stands for it.
pub fn messages(step: &Step) -> impl Iterator<Item = (Channel, &Operand)> {
    let operands = step.inputs.iter().map(|input| (input, false)).chain([(&step.output, true)]);
    operands
        .filter_map(|(operand, sends)| Some((Channel { peer: operand.peer()?, sends }, operand)))
}

/// One more than the last time at which a step of `plan` runs.
pub(crate) fn end_time(plan: &Plan) -> usize {
    plan.steps.iter().map(|step| step.lag + plan.rounds_of(step.count)).max().unwrap_or(0)
}

/// Every round of every step of a valid plan, in order and in bursts. A device waits until all the
/// steps of a burst can run, runs them, and only then signals its peers.
///
/// A burst is one step, or else consecutive sends to different peers, or consecutive receives from
/// different peers. Those go together because a device reads many flags as quickly as one.
pub fn bursts(plan: &Plan) -> Vec<Vec<StepRound>> {
    let copy_channel = |step: usize| {
        let step = &plan.steps[step];
        messages(step).next().filter(|_| step.action == Action::COPY).map(|message| message.0)
    };
    let go_together = |first: usize, second: usize| {
        let channels = copy_channel(first).zip(copy_channel(second));
        channels.is_some_and(|(a, b)| a.sends == b.sends && a.peer != b.peer)
    };
    let mut bursts = Vec::new();
    for time in 0..end_time(plan) {
        let mut burst: Vec<StepRound> = Vec::new();
        for (step, Step { lag, count, .. }) in plan.steps.iter().enumerate() {
            let Some(round) = time.checked_sub(*lag).filter(|&r| r < plan.rounds_of(*count)) else {
                continue;
            };
            if burst.len() == LONGEST_BURST || !burst.iter().all(|it| go_together(it.step, step)) {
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
