//! The rules for when a step may run, in host memory and on a device.
//!
//! | A rank | Order of steps | Messages that are sent and not received |
//! |---|---|---|
//! | In host memory | Any that their dependencies allow, within [`ROUNDS_IN_FLIGHT`] | To another such rank, one. Its send is complete only if it is [buffered](BUFFERED_BYTES) |
//! | On a device | [Serial](bursts) | To or from any rank, as many as a pipe has slots |

use std::collections::{HashMap, VecDeque};

use oxccl_abi::{BUFFERED_BYTES, Plan, ROUNDS_IN_FLIGHT};

use super::{Budget, Flaw, Stuck};
use crate::{Channel, Devices, StepRound, bursts, messages};

/// The most ranks that the report of a deadlock lists.
const STUCK_SHOWN: usize = 8;

/// The steps that use one channel.
#[derive(Default)]
struct Users {
    /// In the plan's order.
    steps: Vec<usize>,
    /// The position among them of the step whose message is next.
    turn: usize,
}

struct Rank {
    /// Rounds that each step has completed.
    done: Vec<usize>,
    channels: HashMap<Channel, Users>,
    /// If the rank is on a device, the bursts that it has not begun.
    bursts: Option<VecDeque<Vec<StepRound>>>,
}

struct InFlight<M> {
    message: M,
    /// The step that completes when the message is received, unless it has completed already.
    sender: Option<usize>,
}

/// One look through a rank's steps for those that can run.
pub(super) struct Pass {
    rank: usize,
    /// On a host: the next step to look at, and the first time that is too far ahead.
    step: usize,
    horizon: usize,
    /// On a device: what is left of the burst that it has begun.
    burst: std::vec::IntoIter<StepRound>,
}

/// How far each rank has got, and the messages, of type `M`, that are on their way.
pub(super) struct Scheduler<'a, M> {
    plans: &'a [Plan],
    budget: &'a Budget,
    ranks: Vec<Rank>,
    /// The slots of a pipe.
    slots: usize,
    /// By the sender and the receiver.
    links: HashMap<(usize, usize), VecDeque<InFlight<M>>>,
}

impl<'a, M> Scheduler<'a, M> {
    pub(super) fn new(plans: &'a [Plan], devices: Option<&Devices>, budget: &'a Budget) -> Self {
        let rank = |(rank, plan): (usize, &Plan)| {
            let mut channels: HashMap<Channel, Users> = HashMap::new();
            for (index, step) in plan.steps.iter().enumerate() {
                messages(step).for_each(|it| channels.entry(it.0).or_default().steps.push(index));
            }
            for Users { steps, turn } in channels.values_mut() {
                *turn = (0..steps.len()).min_by_key(|&at| plan.steps[steps[at]].lag).unwrap_or(0);
            }
            let is_on_device = devices.is_some_and(|devices| devices.on_device()[rank]);
            let bursts = is_on_device.then(|| bursts(plan).into());
            Rank { done: vec![0; plan.steps.len()], channels, bursts }
        };
        let ranks = plans.iter().enumerate().map(rank).collect();
        let slots = devices.map_or(0, Devices::slots);
        Self { plans, budget, ranks, slots, links: HashMap::new() }
    }

    /// The copies that `rank` has of its scratch.
    pub(super) fn rounds_in_flight(&self, rank: usize) -> usize {
        if self.is_on_device(rank) { 1 } else { ROUNDS_IN_FLIGHT }
    }

    /// The round that a step runs next.
    pub(super) fn round(&self, rank: usize, step: usize) -> usize {
        self.ranks[rank].done[step]
    }

    /// The position, among the steps that use a channel, of the step whose message is next.
    pub(super) fn turn(&self, rank: usize, channel: Channel) -> usize {
        self.ranks[rank].channels[&channel].turn
    }

    pub(super) fn begin_pass(&self, rank: usize) -> Pass {
        let mut pass = Pass { rank, step: 0, horizon: 0, burst: Vec::new().into_iter() };
        if !self.is_on_device(rank) {
            let floor = self.unfinished(rank).map(|step| self.time(rank, step)).min();
            pass.horizon = floor.unwrap_or(0) + ROUNDS_IN_FLIGHT;
        }
        pass
    }

    /// The next step that can run, which the caller must run before it asks again.
    pub(super) fn next_step(&mut self, pass: &mut Pass) -> Option<usize> {
        let rank = pass.rank;
        if !self.is_on_device(rank) {
            let mut steps = pass.step..self.plans[rank].steps.len();
            let ready = steps.find(|&step| self.is_ready_on_host(rank, step, pass.horizon))?;
            pass.step = ready + 1;
            return Some(ready);
        }
        if pass.burst.len() == 0 && self.blocked_pipe(rank).is_none() {
            pass.burst = self.ranks[rank].bursts.as_mut()?.pop_front()?.into_iter();
        }
        pass.burst.next().map(|next| next.step)
    }

    /// Sends a step's message of so many `bytes`, and completes the step if the link holds it.
    pub(super) fn send(&mut self, rank: usize, step: usize, peer: usize, message: M, bytes: usize) {
        let is_buffered = self.has_pipe(rank, peer) || bytes <= BUFFERED_BYTES;
        let sender = (!is_buffered).then_some(step);
        self.links.entry((rank, peer)).or_default().push_back(InFlight { message, sender });
        if is_buffered {
            self.complete(rank, step);
        }
    }

    /// Takes the next message from `peer`, for a step that can run.
    pub(super) fn receive(&mut self, rank: usize, peer: usize) -> M {
        let next = self.links.get_mut(&(peer, rank)).and_then(VecDeque::pop_front);
        let InFlight { message, sender } =
            next.expect("a step runs only once its messages are there");
        if let Some(sender) = sender {
            self.complete(peer, sender);
        }
        message
    }

    /// Ends a step's round, and gives each of its channels to the step whose message is next.
    pub(super) fn complete(&mut self, rank: usize, step: usize) {
        self.ranks[rank].done[step] += 1;
        for (channel, _) in messages(&self.plans[rank].steps[step]) {
            let users = &self.ranks[rank].channels[&channel].steps;
            self.budget.spend(users.len());
            let pending = (0..users.len()).filter(|&at| !self.is_finished(rank, users[at]));
            if let Some(next) = pending.min_by_key(|&at| self.time(rank, users[at])) {
                self.ranks[rank].channels.entry(channel).or_default().turn = next;
            }
        }
    }

    /// Once no step can run, fails unless all have run and every message was received.
    pub(super) fn check_ended(&self) -> Result<(), Flaw> {
        let stuck_at = |rank| match self.blocked_pipe(rank) {
            Some((step, pipe)) => Some(Stuck { rank, step, pipe: Some(pipe) }),
            None => Some(Stuck { rank, step: self.unfinished(rank).next()?, pipe: None }),
        };
        let stuck = Vec::from_iter((0..self.ranks.len()).filter_map(stuck_at).take(STUCK_SHOWN));
        let unreceived = self.links.iter().filter(|link| !link.1.is_empty()).map(|link| *link.0);
        match unreceived.min() {
            _ if !stuck.is_empty() => Err(Flaw::Deadlock { stuck }),
            Some((from, to)) => Err(Flaw::Unreceived { from, to }),
            None => Ok(()),
        }
    }

    fn is_on_device(&self, rank: usize) -> bool {
        self.ranks[rank].bursts.is_some()
    }

    fn has_pipe(&self, rank: usize, peer: usize) -> bool {
        self.is_on_device(rank) || self.is_on_device(peer)
    }

    fn is_finished(&self, rank: usize, step: usize) -> bool {
        let plan = &self.plans[rank];
        self.round(rank, step) == plan.rounds_of(plan.steps[step].count)
    }

    fn time(&self, rank: usize, step: usize) -> usize {
        self.round(rank, step) + self.plans[rank].steps[step].lag
    }

    fn unfinished(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.plans[rank].steps.len()).filter(move |&step| !self.is_finished(rank, step))
    }

    /// Whether a channel has a message for `rank`, or room for one from it.
    fn is_open(&self, rank: usize, Channel { peer, sends }: Channel) -> bool {
        self.budget.spend(1);
        let held = |link| self.links.get(&link).map_or(0, VecDeque::len);
        if sends {
            held((rank, peer)) < if self.has_pipe(rank, peer) { self.slots } else { 1 }
        } else {
            held((peer, rank)) > 0
        }
    }

    fn is_ready_on_host(&self, rank: usize, index: usize, horizon: usize) -> bool {
        let step = &self.plans[rank].steps[index];
        self.budget.spend(1 + step.after.len());
        let is_past = |other: usize| {
            self.is_finished(rank, other) || self.round(rank, other) > self.round(rank, index)
        };
        let has_turn = |channel: Channel| {
            let Users { steps, turn } = &self.ranks[rank].channels[&channel];
            steps[*turn] == index && self.is_open(rank, channel)
        };
        !self.is_finished(rank, index)
            && self.time(rank, index) < horizon
            && step.after.iter().all(|&other| is_past(other))
            && messages(step).all(|message| has_turn(message.0))
    }

    /// The first step and pipe that hold up the next burst of a rank on a device. Serial order keeps
    /// every dependency of a valid plan, so nothing else can hold it up.
    fn blocked_pipe(&self, rank: usize) -> Option<(usize, Channel)> {
        let burst = self.ranks[rank].bursts.as_ref()?.front()?;
        burst.iter().find_map(|&StepRound { step, .. }| {
            let mut channels = messages(&self.plans[rank].steps[step]).map(|message| message.0);
            Some((step, channels.find(|&channel| !self.is_open(rank, channel))?))
        })
    }
}
