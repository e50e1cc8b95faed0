//! Predicts how long the plans of all ranks take, by running them as discrete events.
//!
//! The rules are the engine's: dependencies, the order of messages on a link, the window of rounds
//! and [`BUFFERED_BYTES`](oxccl_abi::BUFFERED_BYTES). The costs are those of [`Facts`]:
//!
//! - A rank's processor does one round of one step at a time, slowed by `crowding`.
//! - A message costs each end its link's overhead, and arrives after its latency.
//! - Inside a host the two ends move the bytes, each taking half of the time for them. Between
//!   hosts they pass through the NIC of each, which carries one message at a time each way.
//! - Copying or reducing takes the time of the memory for each input after the first, or for one.

mod machine;
mod world;

use oxccl_abi::{Call, Facts, Plan};

use self::{machine::Machine, world::World};

/// The most rounds of steps, over all ranks, that are simulated. A step with several peers counts
/// once for each.
pub const SIMULATED_ROUNDS: usize = 1 << 24;

/// Why plans were not simulated.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Unsimulated {
    #[error("the plans have more than the {SIMULATED_ROUNDS} rounds of steps that are simulated")]
    TooLarge,
    #[error("rank {rank} has no plan: {why}")]
    Unplanned { rank: usize, why: String },
    #[error("ranks {from} and {to} differ on how many messages the first sends to the second")]
    Unmatched { from: usize, to: usize },
    #[error("the plans deadlock: rank {rank} waits at step {step}")]
    Deadlock { rank: usize, step: usize },
}

/// What a simulation found. Times are in seconds from when all ranks entered the call.
#[derive(Clone, Debug, PartialEq)]
pub struct Simulation {
    /// When the last rank finished.
    pub seconds: f64,
    /// What each of the ranks that were watched did, in their order.
    pub timelines: Vec<Timeline>,
}

/// What one rank did, and when.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    /// When each step started on its first round, and completed its last.
    pub steps: Vec<(f64, f64)>,
    /// Each round that its processor worked on, in order: the step, the start and the end.
    pub work: Vec<(usize, f64, f64)>,
    /// Where the first round of each of its steps got its messages.
    pub messages: Vec<Message>,
}

/// A message that a rank received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The step that received it.
    pub step: usize,
    /// The rank that sent it.
    pub peer: usize,
    /// The step of that rank that sent it.
    pub peer_step: usize,
}

/// Simulates the plans that `plan_of` gives for each rank, which must be
/// valid, and keeps the timelines of the ranks that are `watched`.
///
/// # Panics
/// If a rank that is watched does not exist.
pub fn simulate(
    call: &Call<'_>,
    facts: &Facts<'_>,
    watched: &[usize],
    mut plan_of: impl FnMut(usize) -> Result<Plan, String>,
) -> Result<Simulation, Unsimulated> {
    let mut plan_of = |rank| plan_of(rank).map_err(|why| Unsimulated::Unplanned { rank, why });
    let size = facts.size();
    // A sample refuses most jobs that are too large at once. Its heaviest may be a lone root.
    let mut sample = Vec::new();
    for eighth in (0..8).filter(|_| size >= 64) {
        sample.push(weight(&plan_of(eighth * (size / 8 - 1) + eighth % 2)?));
    }
    sample.sort_unstable();
    if sample.get(2).is_some_and(|typical| typical.saturating_mul(size) > 2 * SIMULATED_ROUNDS) {
        return Err(Unsimulated::TooLarge);
    }

    let (mut world, mut room) = (World::default(), SIMULATED_ROUNDS);
    for rank in 0..size {
        let plan = plan_of(rank)?;
        room = room.checked_sub(weight(&plan)).ok_or(Unsimulated::TooLarge)?;
        world.add(&plan, call, facts);
    }
    world.join_channels()?;
    Machine::new(world, facts, watched).run()
}

/// A plan's share of the budget: its rounds of steps, or its span of times if that is longer.
fn weight(plan: &Plan) -> usize {
    let rounds = plan.steps.iter().map(|step| {
        let peers = step.inputs.iter().filter(|input| input.peer().is_some()).count();
        plan.rounds_of(step.count).saturating_mul(peers.max(1))
    });
    rounds.fold(0, usize::saturating_add).max(world::times(plan).len())
}
