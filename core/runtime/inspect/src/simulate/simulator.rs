//! The simulator's event loop.

use std::collections::BTreeMap;

use oxccl_abi::{BUFFERED_BYTES, ROUNDS_IN_FLIGHT};

use super::{
    ReceivedMessage, Simulation, SimulationError, Timeline,
    state::{Id, Machine, SimState, span},
};

#[derive(Clone, Copy)]
enum SimEvent {
    /// A rank's processor has finished one round of this task.
    WorkDone(Id),
    /// The first byte of a message of `bytes` reaches the NIC of this receiving link end.
    Reached { link_end: Id, bytes: usize },
    /// A whole message has arrived at this receiving link end.
    Arrived(Id),
    /// This task learns that its oldest message was received.
    Received(Id),
}

pub(super) struct Simulator<'a> {
    state: SimState,
    machine: Machine<'a>,
    now: f64,
    /// Future events, keyed by the bits of their time, which sort like the time. Ranks mostly move
    /// in lockstep, so there are far fewer times than events.
    event_queue: BTreeMap<u64, Vec<SimEvent>>,
    /// When each host's NIC is next free to send, and to receive.
    nics: Vec<(f64, f64)>,
    /// For each rank that is watched, the index of its timeline.
    watched: Vec<Option<u32>>,
    timelines: Vec<Timeline>,
}

impl<'a> Simulator<'a> {
    pub(super) fn new(state: SimState, machine: Machine<'a>, ranks: &[usize]) -> Self {
        let facts = machine.facts;
        let mut watched = vec![None; facts.size()];
        let mut timelines = Vec::new();
        for &rank in ranks {
            watched[rank] = Some(timelines.len() as u32);
            let steps = vec![(0.0, 0.0); state.ranks[rank].tasks.len()];
            timelines.push(Timeline { steps, ..Timeline::default() });
        }
        let nics = vec![(0.0, 0.0); facts.hosts().iter().max().map_or(0, |&n| n as usize + 1)];
        Self { state, machine, now: 0.0, event_queue: BTreeMap::new(), nics, watched, timelines }
    }

    pub(super) fn run(mut self) -> Result<Simulation, SimulationError> {
        (0..self.state.tasks.len() as Id).for_each(|task| self.try_start(task));
        while let Some((time, events)) = self.event_queue.pop_first() {
            self.now = f64::from_bits(time);
            for event in events {
                match event {
                    SimEvent::WorkDone(task) => self.finish_work(task),
                    SimEvent::Reached { link_end, bytes } => self.receive_at_nic(link_end, bytes),
                    SimEvent::Arrived(link_end) => {
                        self.state.link_ends[link_end as usize].arrived += 1;
                        self.try_next(link_end);
                    }
                    SimEvent::Received(task) => self.complete(task),
                }
            }
        }
        match self.state.tasks.iter().position(|task| task.done < task.rounds) {
            Some(task) => {
                let (rank, step) = self.locate(task as Id);
                Err(SimulationError::Deadlock { rank, step })
            }
            None => Ok(Simulation { seconds: self.now, timelines: self.timelines }),
        }
    }

    fn schedule(&mut self, time: f64, event: SimEvent) {
        self.event_queue.entry(time.to_bits()).or_default().push(event);
    }

    /// A task's rank, and its step's index in that rank's plan.
    fn locate(&self, task: Id) -> (usize, usize) {
        let rank = self.state.tasks[task as usize].rank as usize;
        (rank, (task - self.state.ranks[rank].tasks.start) as usize)
    }

    /// If the task's rank is watched, the rank's timeline and the step's index.
    fn timeline(&mut self, task: Id) -> Option<(&mut Timeline, usize)> {
        let (rank, step) = self.locate(task);
        Some((&mut self.timelines[self.watched[rank]? as usize], step))
    }

    /// The elements in the task's current or next round.
    fn elements(&self, task: Id) -> usize {
        let task = &self.state.tasks[task as usize];
        let chunk = self.state.ranks[task.rank as usize].chunk;
        (task.count - task.worked as usize * chunk).min(chunk)
    }

    /// Whether a task may start its next round. A condition that holds once keeps holding, so
    /// `cleared` remembers the conditions that need no further check.
    fn may_start(&mut self, id: Id) -> bool {
        let state = &self.state;
        let task = &self.state.tasks[id as usize];
        let round = task.started;
        let floor = state.ranks[task.rank as usize].times.start;
        let in_window = task.first_time + round < floor + ROUNDS_IN_FLIGHT as u32;
        if round == task.rounds || round > task.worked || !in_window {
            return false;
        }
        let allows = |&entry: &usize| {
            let named = state.lists[entry];
            if task.after().contains(&entry) {
                let earlier = &state.tasks[named as usize];
                return earlier.done >= earlier.rounds.min(round + 1);
            }
            let link_end = &state.link_ends[named as usize];
            state.task_of_message(named, link_end.passed) == Some(id)
                && (task.sent_width > 0 || link_end.arrived > link_end.passed)
        };
        let unknown = task.after().start + task.cleared as usize..task.link_ends().end;
        let cleared = unknown.clone().take_while(allows).count();
        self.state.tasks[id as usize].cleared += cleared as u32;
        cleared == unknown.len()
    }

    /// Queues a task's next round for its rank's processor, if it may start.
    fn try_start(&mut self, id: Id) {
        if !self.may_start(id) {
            return;
        }
        let elements = self.elements(id) as f64;
        let task = &mut self.state.tasks[id as usize];
        let is_first = task.started == 0;
        let rank = &mut self.state.ranks[task.rank as usize];
        task.started += 1;
        task.cleared = 0;
        let start = self.now.max(rank.free_at);
        let end = start + f64::from(task.overhead) + elements * f64::from(task.per_element);
        rank.free_at = end;
        self.schedule(end, SimEvent::WorkDone(id));
        if let Some((timeline, step)) = self.timeline(id) {
            timeline.work.push((step, start, end));
            if is_first {
                timeline.steps[step].0 = start;
            }
        }
    }

    /// Tries to start the task that owns the next message on a link end.
    fn try_next(&mut self, link_end: Id) {
        if let Some(task) =
            self.state.task_of_message(link_end, self.state.link_ends[link_end as usize].passed)
        {
            self.try_start(task);
        }
    }

    fn finish_work(&mut self, id: Id) {
        let task = &self.state.tasks[id as usize];
        let link_ends = task.link_ends();
        let width = task.sent_width as usize;
        let mut is_complete = true;
        for entry in link_ends.clone() {
            match width {
                0 => self.receive(id, self.state.lists[entry]),
                _ => {
                    is_complete = self.send(id, self.state.lists[entry], width * self.elements(id))
                }
            }
        }
        self.state.tasks[id as usize].worked += 1;
        if is_complete {
            self.complete(id);
        }
        link_ends.for_each(|entry| self.try_next(self.state.lists[entry]));
        self.try_start(id);
    }

    /// Sends a message, and returns true if it is buffered, which completes the send.
    fn send(&mut self, id: Id, index: Id, bytes: usize) -> bool {
        let task = &self.state.tasks[id as usize];
        let rank = task.rank as usize;
        let is_caught_up = task.done == task.worked;
        let remote_end = self.state.link_ends[index as usize].remote_end;
        let received = self.state.link_ends[remote_end as usize].passed;
        let link_end = &mut self.state.link_ends[index as usize];
        let is_buffered = bytes <= BUFFERED_BYTES && link_end.passed == received && is_caught_up;
        link_end.buffered |= is_buffered;
        link_end.passed += 1;
        let (cost, is_near) = self.machine.link(rank, link_end.peer as usize);
        if is_near {
            self.schedule(self.now + cost.latency, SimEvent::Arrived(remote_end));
        } else {
            let free_at = &mut self.nics[self.machine.facts.hosts()[rank] as usize].0;
            let start = self.now.max(*free_at);
            *free_at = start + bytes as f64 / cost.bandwidth;
            self.schedule(start + cost.latency, SimEvent::Reached { link_end: remote_end, bytes });
        }
        is_buffered
    }

    fn receive_at_nic(&mut self, link_end: Id, bytes: usize) {
        let remote_end = self.state.link_ends[link_end as usize].remote_end;
        let host =
            self.machine.facts.hosts()[self.state.link_ends[remote_end as usize].peer as usize];
        let free_at = &mut self.nics[host as usize].1;
        *free_at = self.now.max(*free_at) + bytes as f64 / self.machine.facts.far.bandwidth;
        let arrival = *free_at;
        self.schedule(arrival, SimEvent::Arrived(link_end));
    }

    fn receive(&mut self, id: Id, index: Id) {
        let link_end = &mut self.state.link_ends[index as usize];
        let remote_end = link_end.remote_end;
        let message = link_end.passed;
        link_end.passed += 1;
        let sender =
            self.state.task_of_message(remote_end, message).expect("twins have as many messages");
        let (rank, _) = self.locate(id);
        let (peer, peer_step) = self.locate(sender);
        if !std::mem::take(&mut self.state.link_ends[remote_end as usize].buffered) {
            let latency = self.machine.link(rank, peer).0.latency;
            self.schedule(self.now + latency, SimEvent::Received(sender));
        }
        if self.state.tasks[id as usize].worked == 0
            && let Some((timeline, step)) = self.timeline(id)
        {
            timeline.messages.push(ReceivedMessage { step, peer, peer_step });
        }
    }

    fn complete(&mut self, id: Id) {
        let task = &mut self.state.tasks[id as usize];
        self.state.pending[(task.first_time + task.done) as usize] -= 1;
        task.done += 1;
        let before = task.before();
        let rank = task.rank as usize;
        let now = self.now;
        if let Some((timeline, step)) = self.timeline(id) {
            timeline.steps[step].1 = now;
        }
        let times = &mut self.state.ranks[rank].times;
        let past = self.state.pending[span(times)].iter().take_while(|&&left| left == 0).count();
        times.start += past as u32;
        let opens_window = past > 0 && times.len() + past > ROUNDS_IN_FLIGHT;
        before.for_each(|entry| self.try_start(self.state.lists[entry]));
        if opens_window {
            self.state.ranks[rank].tasks.clone().for_each(|task| self.try_start(task));
        }
    }
}
