//! The events of a simulation, and what each sets off.

use std::collections::BTreeMap;

use oxccl_abi::{BUFFERED_BYTES, Facts, ROUNDS_IN_FLIGHT};

use super::{
    Message, Simulation, Timeline, Unsimulated,
    world::{Id, World, link, span},
};

#[derive(Clone, Copy)]
enum Event {
    /// A task's processor has finished a round.
    Worked(Id),
    /// The first of a message's `bytes` reaches the NIC of this receiving channel.
    Reached { channel: Id, bytes: usize },
    /// All of a message is at this receiving channel.
    Arrived(Id),
    /// A task hears that its oldest message was received.
    Received(Id),
}

pub(super) struct Machine<'a> {
    world: World,
    facts: &'a Facts<'a>,
    now: f64,
    /// What is to come at each time, by the time's bits, which sort as it does. Ranks mostly move
    /// in step, so there are far fewer times than events.
    agenda: BTreeMap<u64, Vec<Event>>,
    /// When each host's NIC is next free to send, and to receive.
    nics: Vec<(f64, f64)>,
    /// The position of each rank's timeline, if it is watched.
    watched: Vec<Option<u32>>,
    timelines: Vec<Timeline>,
}

impl<'a> Machine<'a> {
    pub(super) fn new(world: World, facts: &'a Facts<'a>, ranks: &[usize]) -> Self {
        let (mut watched, mut timelines) = (vec![None; facts.size()], Vec::new());
        for &rank in ranks {
            watched[rank] = Some(timelines.len() as u32);
            let steps = vec![(0.0, 0.0); world.ranks[rank].tasks.len()];
            timelines.push(Timeline { steps, ..Timeline::default() });
        }
        let nics = vec![(0.0, 0.0); facts.hosts().iter().max().map_or(0, |&n| n as usize + 1)];
        Self { world, facts, now: 0.0, agenda: BTreeMap::new(), nics, watched, timelines }
    }

    pub(super) fn run(mut self) -> Result<Simulation, Unsimulated> {
        (0..self.world.tasks.len() as Id).for_each(|task| self.try_start(task));
        while let Some((time, events)) = self.agenda.pop_first() {
            self.now = f64::from_bits(time);
            for event in events {
                match event {
                    Event::Worked(task) => self.finish_work(task),
                    Event::Reached { channel, bytes } => self.take_in(channel, bytes),
                    Event::Arrived(channel) => {
                        self.world.channels[channel as usize].arrived += 1;
                        self.try_next(channel);
                    }
                    Event::Received(task) => self.complete(task),
                }
            }
        }
        match self.world.tasks.iter().position(|task| task.done < task.rounds) {
            Some(task) => {
                let (rank, step) = self.locate(task as Id);
                Err(Unsimulated::Deadlock { rank, step })
            }
            None => Ok(Simulation { seconds: self.now, timelines: self.timelines }),
        }
    }

    fn schedule(&mut self, time: f64, event: Event) {
        self.agenda.entry(time.to_bits()).or_default().push(event);
    }

    /// A task's rank, and its position in that rank's plan.
    fn locate(&self, task: Id) -> (usize, usize) {
        let rank = self.world.tasks[task as usize].rank as usize;
        (rank, (task - self.world.ranks[rank].tasks.start) as usize)
    }

    /// The timeline of a task's rank and its position there, if the rank is watched.
    fn timeline(&mut self, task: Id) -> Option<(&mut Timeline, usize)> {
        let (rank, step) = self.locate(task);
        Some((&mut self.timelines[self.watched[rank]? as usize], step))
    }

    /// The elements in the round that a task is to work on, or is working on.
    fn elements(&self, task: Id) -> usize {
        let task = &self.world.tasks[task as usize];
        let chunk = self.world.ranks[task.rank as usize].chunk;
        (task.count - task.worked as usize * chunk).min(chunk)
    }

    /// Whether a task may start its next round. What has let it once goes on letting it.
    fn may_start(&mut self, id: Id) -> bool {
        let (world, task) = (&self.world, &self.world.tasks[id as usize]);
        let (round, floor) = (task.started, world.ranks[task.rank as usize].times.start);
        let in_window = task.first_time + round < floor + ROUNDS_IN_FLIGHT as u32;
        if round == task.rounds || round > task.worked || !in_window {
            return false;
        }
        let lets = |&entry: &usize| {
            let named = world.lists[entry];
            if task.after().contains(&entry) {
                let earlier = &world.tasks[named as usize];
                return earlier.done >= earlier.rounds.min(round + 1);
            }
            let channel = &world.channels[named as usize];
            world.turn(named, channel.passed) == Some(id)
                && (task.sent_width > 0 || channel.arrived > channel.passed)
        };
        let unknown = task.after().start + task.cleared as usize..task.channels().end;
        let cleared = unknown.clone().take_while(lets).count();
        self.world.tasks[id as usize].cleared += cleared as u32;
        cleared == unknown.len()
    }

    /// Queues a task's next round for its rank's processor, if it may start.
    fn try_start(&mut self, id: Id) {
        if !self.may_start(id) {
            return;
        }
        let elements = self.elements(id) as f64;
        let task = &mut self.world.tasks[id as usize];
        let (is_first, rank) = (task.started == 0, &mut self.world.ranks[task.rank as usize]);
        (task.started, task.cleared) = (task.started + 1, 0);
        let start = self.now.max(rank.free_at);
        let end = start + f64::from(task.overhead) + elements * f64::from(task.per_element);
        rank.free_at = end;
        self.schedule(end, Event::Worked(id));
        if let Some((timeline, step)) = self.timeline(id) {
            timeline.work.push((step, start, end));
            if is_first {
                timeline.steps[step].0 = start;
            }
        }
    }

    /// Tries the task whose turn it is on a channel.
    fn try_next(&mut self, channel: Id) {
        if let Some(task) = self.world.turn(channel, self.world.channels[channel as usize].passed) {
            self.try_start(task);
        }
    }

    fn finish_work(&mut self, id: Id) {
        let task = &self.world.tasks[id as usize];
        let (channels, width) = (task.channels(), task.sent_width as usize);
        let mut is_complete = true;
        for entry in channels.clone() {
            match width {
                0 => self.receive(id, self.world.lists[entry]),
                _ => {
                    is_complete = self.send(id, self.world.lists[entry], width * self.elements(id))
                }
            }
        }
        self.world.tasks[id as usize].worked += 1;
        if is_complete {
            self.complete(id);
        }
        channels.for_each(|entry| self.try_next(self.world.lists[entry]));
        self.try_start(id);
    }

    /// Puts a message on its way, and says whether that completes the send.
    fn send(&mut self, id: Id, index: Id, bytes: usize) -> bool {
        let task = &self.world.tasks[id as usize];
        let (rank, is_caught_up) = (task.rank as usize, task.done == task.worked);
        let twin = self.world.channels[index as usize].twin;
        let received = self.world.channels[twin as usize].passed;
        let channel = &mut self.world.channels[index as usize];
        let is_buffered = bytes <= BUFFERED_BYTES && channel.passed == received && is_caught_up;
        channel.buffered |= is_buffered;
        channel.passed += 1;
        let (cost, is_near) = link(self.facts, rank, channel.peer as usize);
        if is_near {
            self.schedule(self.now + cost.latency, Event::Arrived(twin));
        } else {
            let free_at = &mut self.nics[self.facts.hosts()[rank] as usize].0;
            let start = self.now.max(*free_at);
            *free_at = start + bytes as f64 / cost.bandwidth;
            self.schedule(start + cost.latency, Event::Reached { channel: twin, bytes });
        }
        is_buffered
    }

    fn take_in(&mut self, channel: Id, bytes: usize) {
        let twin = self.world.channels[channel as usize].twin;
        let host = self.facts.hosts()[self.world.channels[twin as usize].peer as usize];
        let free_at = &mut self.nics[host as usize].1;
        *free_at = self.now.max(*free_at) + bytes as f64 / self.facts.far.bandwidth;
        let arrival = *free_at;
        self.schedule(arrival, Event::Arrived(channel));
    }

    fn receive(&mut self, id: Id, index: Id) {
        let channel = &mut self.world.channels[index as usize];
        let (twin, message) = (channel.twin, channel.passed);
        channel.passed += 1;
        let sender = self.world.turn(twin, message).expect("twins have as many messages");
        let ((rank, _), (peer, peer_step)) = (self.locate(id), self.locate(sender));
        if !std::mem::take(&mut self.world.channels[twin as usize].buffered) {
            let latency = link(self.facts, rank, peer).0.latency;
            self.schedule(self.now + latency, Event::Received(sender));
        }
        if self.world.tasks[id as usize].worked == 0
            && let Some((timeline, step)) = self.timeline(id)
        {
            timeline.messages.push(Message { step, peer, peer_step });
        }
    }

    fn complete(&mut self, id: Id) {
        let task = &mut self.world.tasks[id as usize];
        self.world.pending[(task.first_time + task.done) as usize] -= 1;
        task.done += 1;
        let (before, rank, now) = (task.before(), task.rank as usize, self.now);
        if let Some((timeline, step)) = self.timeline(id) {
            timeline.steps[step].1 = now;
        }
        let times = &mut self.world.ranks[rank].times;
        let past = self.world.pending[span(times)].iter().take_while(|&&left| left == 0).count();
        times.start += past as u32;
        let opens_window = past > 0 && times.len() + past > ROUNDS_IN_FLIGHT;
        before.for_each(|entry| self.try_start(self.world.lists[entry]));
        if opens_window {
            self.world.ranks[rank].tasks.clone().for_each(|task| self.try_start(task));
        }
    }
}
