//! A discrete-event simulator that predicts how long the plans of all ranks take.
//!
//! It follows the engine's rules: dependencies, the order of messages on a link, the window of
//! rounds, and [`BUFFERED_BYTES`](oxccl_abi::BUFFERED_BYTES). The costs come from [`Facts`]:
//!
//! - A rank's processor works on one round of one step at a time, slowed by `crowding`.
//! - A message costs each end the link's overhead, and arrives after the link's latency.
//! - Within a host, each end spends half of the transfer time. Between hosts, the bytes pass
//!   through both hosts' NICs, and a NIC carries one message at a time in each direction.
//! - Of the sends of a multicast through shared memory, only the first spends its half.
//! - A copy reads its input at memory bandwidth. A reduction reads each input after the first.

mod simulator;
mod state;

use oxccl_abi::{Call, Facts, Plan};

use self::{
    simulator::Simulator,
    state::{Machine, SimState},
};

/// The most rounds of steps, over all ranks, that can be simulated. A step with several peers
/// counts once for each peer.
pub const SIMULATED_ROUNDS: usize = 1 << 24;

/// Why plans were not simulated.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum SimulationError {
    #[error("the plans have more than the {SIMULATED_ROUNDS} rounds of steps that are simulated")]
    TooLarge,
    #[error("rank {rank} has no plan: {why}")]
    NoPlan { rank: usize, why: String },
    #[error("ranks {from} and {to} differ on how many messages the first sends to the second")]
    Unmatched { from: usize, to: usize },
    #[error("the plans deadlock: rank {rank} waits at step {step}")]
    Deadlock { rank: usize, step: usize },
}

/// The result of a simulation. Times are in seconds since all ranks entered the call.
#[derive(Clone, Debug, PartialEq)]
pub struct Simulation {
    /// When the last rank finished.
    pub seconds: f64,
    /// The timelines of the watched ranks, in the order given.
    pub timelines: Vec<Timeline>,
}

/// What one rank did, and when.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    /// For each step, the start of its first round and the completion of its last round.
    pub steps: Vec<(f64, f64)>,
    /// The step, start and end of each round that the processor worked on, in order.
    pub work: Vec<(usize, f64, f64)>,
    /// The messages that each step received in its first round.
    pub messages: Vec<ReceivedMessage>,
}

/// A message that a rank received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceivedMessage {
    /// The step that received the message.
    pub step: usize,
    /// The rank that sent the message.
    pub peer: usize,
    /// The sender's step.
    pub peer_step: usize,
}

/// Simulates the plan that `plan_of` returns for each rank, and records the timelines of the
/// `watched` ranks. The plans must be valid. Ranks on one host of `domains` use its `near` link.
///
/// # Panics
/// If a watched rank does not exist.
pub fn simulate(
    call: &Call<'_>,
    facts: &Facts<'_>,
    domains: Option<&Facts<'_>>,
    watched: &[usize],
    mut plan_of: impl FnMut(usize) -> Result<Plan, String>,
) -> Result<Simulation, SimulationError> {
    let mut plan_of = |rank| plan_of(rank).map_err(|why| SimulationError::NoPlan { rank, why });
    let machine = Machine { facts, domains };
    let size = facts.size();
    // Sample a few ranks to refuse most oversized jobs quickly. Ignore the heaviest samples, since
    // one may be a root with far more steps than other ranks.
    let mut sample = Vec::new();
    for eighth in (0..8).filter(|_| size >= 64) {
        sample.push(weight(&plan_of(eighth * (size / 8 - 1) + eighth % 2)?));
    }
    sample.sort_unstable();
    if sample.get(2).is_some_and(|typical| typical.saturating_mul(size) > 2 * SIMULATED_ROUNDS) {
        return Err(SimulationError::TooLarge);
    }

    let mut state = SimState::default();
    let mut budget = SIMULATED_ROUNDS;
    for rank in 0..size {
        let plan = plan_of(rank)?;
        budget = budget.checked_sub(weight(&plan)).ok_or(SimulationError::TooLarge)?;
        state.add(&plan, call, machine);
    }
    state.pair_link_ends()?;
    Simulator::new(state, machine, watched).run()
}

/// A plan's share of the budget: its rounds of steps, or its span of times if that is larger.
fn weight(plan: &Plan) -> usize {
    let rounds = plan.steps.iter().map(|step| {
        let peers = step.inputs.iter().filter(|input| input.peer().is_some()).count();
        plan.rounds_of(step.count).saturating_mul(peers.max(1))
    });
    rounds.fold(0, usize::saturating_add).max(state::times(plan).len())
}
