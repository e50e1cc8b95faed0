//! The plans of all ranks, packed into a few flat tables.

use std::ops::Range;

use oxccl_abi::{Action, Call, Facts, LinkCost, Operand, Plan, Step};

use super::Unsimulated;

/// A position in a table. The budget keeps them all small.
pub(super) type Id = u32;

pub(super) fn span(range: &Range<Id>) -> Range<usize> {
    range.start as usize..range.end as usize
}

#[derive(Default)]
pub(super) struct World {
    pub(super) ranks: Vec<Rank>,
    pub(super) tasks: Vec<Task>,
    pub(super) channels: Vec<Channel>,
    /// The lists that tasks and channels point into.
    pub(super) lists: Vec<Id>,
    /// For each time of each rank, how many rounds have yet to complete.
    pub(super) pending: Vec<u32>,
}

pub(super) struct Rank {
    pub(super) tasks: Range<Id>,
    /// In order of peer, receiving before sending.
    channels: Range<Id>,
    /// Its part of `pending`, from its oldest time that is not complete.
    pub(super) times: Range<Id>,
    pub(super) chunk: usize,
    /// When its processor has done all that it has been given.
    pub(super) free_at: f64,
}

/// A step, and how far it has got.
pub(super) struct Task {
    pub(super) rank: Id,
    pub(super) count: usize,
    pub(super) rounds: u32,
    /// The place in `pending` of its first round.
    pub(super) first_time: Id,
    /// Where its three lists start, and the last ends: the tasks that it waits for, its channels,
    /// and the tasks that wait for it.
    bounds: [Id; 4],
    /// Seconds of processor for a round, and for each element in it.
    pub(super) overhead: f32,
    pub(super) per_element: f32,
    /// Bytes in an element that it sends; 0 unless it is a send.
    pub(super) sent_width: u32,
    /// Rounds that it has started, that it has worked through, and that are complete.
    pub(super) started: u32,
    pub(super) worked: u32,
    pub(super) done: u32,
    /// How many entries of its first two lists are known to let its next round start.
    pub(super) cleared: u32,
}

impl Task {
    pub(super) fn after(&self) -> Range<usize> {
        span(&(self.bounds[0]..self.bounds[1]))
    }

    pub(super) fn channels(&self) -> Range<usize> {
        span(&(self.bounds[1]..self.bounds[2]))
    }

    pub(super) fn before(&self) -> Range<usize> {
        span(&(self.bounds[2]..self.bounds[3]))
    }
}

/// One end of one direction of a link.
pub(super) struct Channel {
    pub(super) peer: Id,
    sends: bool,
    /// The other end.
    pub(super) twin: Id,
    /// The task of each of its messages, in order.
    pub(super) turns: Range<Id>,
    /// How many messages it has sent or received, and at a receiving end how many have arrived.
    pub(super) passed: u32,
    pub(super) arrived: u32,
    /// At a sending end, whether the send of the oldest message in flight is already complete.
    pub(super) buffered: bool,
}

/// The times at which a plan does something.
pub(super) fn times(plan: &Plan) -> Range<usize> {
    let end = |step: &Step| step.lag.saturating_add(plan.rounds_of(step.count));
    let first = plan.steps.iter().map(|step| step.lag).min();
    first.unwrap_or(0)..plan.steps.iter().map(end).max().unwrap_or(0)
}

/// The kind of link between two ranks, and whether it is inside a host.
pub(super) fn link(facts: &Facts<'_>, a: usize, b: usize) -> (LinkCost, bool) {
    let is_near = facts.hosts()[a] == facts.hosts()[b];
    (if is_near { facts.near } else { facts.far }, is_near)
}

fn remotes(step: &Step) -> impl Iterator<Item = (&Operand, bool)> {
    let all = step.inputs.iter().map(|input| (input, false)).chain([(&step.output, true)]);
    all.filter(|(operand, _)| operand.peer().is_some())
}

/// Seconds of `rank`'s processor for a round of a step, and for each element in it.
fn price(step: &Step, rank: usize, call: &Call<'_>, facts: &Facts<'_>) -> (f64, f64) {
    let width = |operand: &Operand| operand.width(call.element_size) as f64;
    let (mut overhead, mut per_element) = (0.0, 0.0);
    for (operand, _) in remotes(step) {
        let (cost, is_near) = link(facts, rank, operand.at);
        overhead += cost.overhead;
        per_element += if is_near { width(operand) / cost.bandwidth / 2.0 } else { 0.0 };
    }
    if step.action != Action::COPY || remotes(step).next().is_none() {
        let touched = step.inputs.iter().skip(usize::from(step.inputs.len() > 1));
        per_element += touched.map(width).sum::<f64>() / facts.memory_bandwidth;
    }
    (overhead * facts.crowding, per_element * facts.crowding)
}

impl World {
    /// Adds the plan of the next rank.
    pub(super) fn add(&mut self, plan: &Plan, call: &Call<'_>, facts: &Facts<'_>) {
        let (rank, first_task) = (self.ranks.len(), self.tasks.len() as Id);
        let channels = self.add_channels(plan, first_task);
        let (times, first_time) = (times(plan), self.pending.len());
        self.pending.resize(first_time + times.len(), 0);
        let mut edges = Vec::new();
        for (index, step) in plan.steps.iter().enumerate() {
            edges.extend(step.after.iter().map(|&earlier| (earlier, first_task + index as Id)));
        }
        edges.sort_unstable();
        let mut edges = edges.into_iter().peekable();

        for (index, step) in plan.steps.iter().enumerate() {
            let mut bounds = [self.lists.len() as Id; 4];
            self.lists.extend(step.after.iter().map(|&earlier| first_task + earlier as Id));
            bounds[1] = self.lists.len() as Id;
            for (operand, sends) in remotes(step) {
                self.lists.extend(self.find(&channels, operand.at as Id, sends));
            }
            bounds[2] = self.lists.len() as Id;
            while let Some((_, later)) = edges.next_if(|edge| edge.0 == index) {
                self.lists.push(later);
            }
            bounds[3] = self.lists.len() as Id;

            let (rounds, time) =
                (plan.rounds_of(step.count), first_time + (step.lag - times.start));
            self.pending[time..time + rounds].iter_mut().for_each(|pending| *pending += 1);
            let (overhead, per_element) = price(step, rank, call, facts);
            let sent_width = step.output.peer().map_or(0, |_| step.output.width(call.element_size));
            self.tasks.push(Task {
                rank: rank as Id,
                count: step.count,
                rounds: rounds as u32,
                first_time: time as Id,
                bounds,
                overhead: overhead as f32,
                per_element: per_element as f32,
                sent_width: sent_width as u32,
                started: 0,
                worked: 0,
                done: 0,
                cleared: 0,
            });
        }
        self.ranks.push(Rank {
            tasks: first_task..self.tasks.len() as Id,
            channels,
            times: first_time as Id..self.pending.len() as Id,
            chunk: plan.chunk,
            free_at: 0.0,
        });
    }

    fn add_channels(&mut self, plan: &Plan, first_task: Id) -> Range<Id> {
        let mut messages = Vec::new();
        for (step, task) in plan.steps.iter().zip(first_task..) {
            for (operand, sends) in remotes(step) {
                let message = |round| ((operand.at as Id, sends), step.lag + round, task);
                messages.extend((0..plan.rounds_of(step.count)).map(message));
            }
        }
        messages.sort_unstable();
        let first = self.channels.len() as Id;
        for messages in messages.chunk_by(|a, b| a.0 == b.0) {
            let ((peer, sends), start) = (messages[0].0, self.lists.len() as Id);
            self.lists.extend(messages.iter().map(|message| message.2));
            let turns = start..self.lists.len() as Id;
            let (twin, passed, arrived, buffered) = (0, 0, 0, false);
            self.channels.push(Channel { peer, sends, twin, turns, passed, arrived, buffered });
        }
        first..self.channels.len() as Id
    }

    fn find(&self, among: &Range<Id>, peer: Id, sends: bool) -> Option<Id> {
        let key = |channel: &Channel| (channel.peer, channel.sends);
        let found = self.channels[span(among)].binary_search_by_key(&(peer, sends), key);
        found.ok().map(|index| among.start + index as Id)
    }

    /// Gives each channel its twin, once all ranks are there.
    pub(super) fn join_channels(&mut self) -> Result<(), Unsimulated> {
        for (rank, state) in self.ranks.iter().enumerate() {
            for index in span(&state.channels) {
                let Channel { peer, sends, ref turns, .. } = self.channels[index];
                let twin = self.find(&self.ranks[peer as usize].channels, rank as Id, !sends);
                let fits = |&twin: &Id| self.channels[twin as usize].turns.len() == turns.len();
                let (from, to) = if sends { (rank, peer as usize) } else { (peer as usize, rank) };
                let twin = twin.filter(fits).ok_or(Unsimulated::Unmatched { from, to })?;
                self.channels[index].twin = twin;
            }
        }
        Ok(())
    }

    /// The task of a channel's message with this number, if there is one.
    pub(super) fn turn(&self, channel: Id, message: u32) -> Option<Id> {
        self.lists[span(&self.channels[channel as usize].turns)].get(message as usize).copied()
    }
}
