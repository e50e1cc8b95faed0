//! One rank, polled as the library polls it: by a caller that waits, or else only if it has work.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use oxccl_engine::{Budget, CommError, ControlEndpoint, Engine};
use oxccl_link::{CommInfo, Multiplexer, OobChannel, OobEvent, SharedLinks, SharedLinksQueue};
use oxccl_select::Planner;

use crate::{
    calls::{RunningCall, ScenarioStep},
    oob::{Recipient, SimOob},
};

pub(crate) struct SimulatedRank {
    /// First, so that it is dropped before the buffers. None once the rank has gone.
    pub(crate) engine: Option<Engine>,
    control: Arc<ControlEndpoint>,
    /// With their queue. The engine may leave them unused.
    shared: (Arc<SharedLinks>, Arc<SharedLinksQueue>),
    shares_links: bool,
    pub(crate) oob_sim: SimOob,
    running: Vec<RunningCall>,
    spent: Vec<RunningCall>,
    /// How many steps it has begun.
    pub(crate) steps: usize,
    /// When it next begins a step or, after the last, asks its peers what they have received.
    pub(crate) busy_until: Duration,
    /// Until then it does nothing at all.
    pub(crate) stopped_until: Duration,
    /// A step's number, and how long the rank is busy after that step.
    pub(crate) busy_after: Option<(usize, Duration)>,
    /// Whether it exits straight after its last step, without dropping its communicator.
    pub(crate) exits_at_once: bool,
    pub(crate) failure: Option<CommError>,
    /// When its latest step ended.
    pub(crate) step_ended: Duration,
    pub(crate) float_sums: Vec<Vec<u32>>,
    /// The most connections that any of its links had at the end.
    pub(crate) connections: usize,
}

impl SimulatedRank {
    pub(crate) fn new(
        (comm, planner): (CommInfo, Planner),
        oob_sim: SimOob,
        initial_count: u64,
        shares_links: bool,
    ) -> Self {
        let control = Arc::<ControlEndpoint>::default();
        let links_control = Arc::<SharedLinksQueue>::default();
        let oob = Box::new(oob_sim.on(Recipient::SharedLinks));
        let size = comm.hosts.len() as u32;
        let links_comm = CommInfo { id: 2, ..comm.clone() };
        let links = Arc::new(SharedLinks::new(links_comm, oob, links_control.clone()));
        let mut engine = Engine::new(comm, planner, Box::new(oob_sim.clone()), control.clone());
        engine.count_from(initial_count);
        if shares_links {
            engine.share(Arc::new(Budget::new(links.clone())), (0..size).collect());
        }
        Self {
            engine: Some(engine),
            control,
            shared: (links, links_control),
            shares_links,
            oob_sim,
            running: Vec::new(),
            spent: Vec::new(),
            steps: 0,
            busy_until: Duration::ZERO,
            stopped_until: Duration::ZERO,
            busy_after: None,
            exits_at_once: false,
            failure: None,
            step_ended: Duration::ZERO,
            float_sums: Vec::new(),
            connections: 0,
        }
    }

    pub(crate) fn receive_event(&mut self, from: usize, (queue, event): (Recipient, OobEvent)) {
        if let Recipient::SharedLinks = queue {
            self.shared.1.deliver(event);
        } else if let Some(answer) = self.control.deliver(event) {
            self.oob_sim.on(queue).send(from, answer);
        }
    }

    pub(crate) fn end(&mut self, death: Option<&str>) {
        self.oob_sim.close(death);
        let links = self.engine.take().map(|mut engine| engine.links()).unwrap_or_default();
        self.connections = links.iter().map(|link| link.connections).max().unwrap_or(0);
        self.shared.0.close();
        self.spent.iter().for_each(RunningCall::assert_untouched_since);
    }

    /// Takes one turn, at `now` after `start`, and says whether anything moved.
    pub(crate) fn turn(
        &mut self,
        steps: &[ScenarioStep],
        rng: &mut Rng,
        start: Instant,
        now: Duration,
    ) -> bool {
        let Some(engine) = &mut self.engine else { return false };
        let links_moved = self.shared.0.has_work() && self.shared.0.poll(start + now);
        let is_free = self.running.is_empty() && now >= self.busy_until;
        let next = steps.get(self.steps).filter(|_| self.failure.is_none());
        if let Some(step) = next.filter(|_| is_free) {
            self.steps += 1;
            // SAFETY: the buffers are kept for longer than the engine.
            self.running = unsafe { step.submit(engine) };
            self.running.iter().for_each(|call| engine.await_call(call.request_id));
        }
        let is_closing = next.is_none() && self.running.is_empty();
        if self.running.is_empty() && !is_closing && !engine.has_work() {
            return links_moved;
        }
        let mut moved = (0..rng.usize(1..4)).fold(links_moved, |moved, _| moved | engine.poll());
        let was_running = !self.running.is_empty();
        for mut call in std::mem::take(&mut self.running) {
            match engine.outcome(call.request_id) {
                None => self.running.push(call),
                Some(outcome) => {
                    self.float_sums.extend(call.finish(outcome.is_ok()));
                    self.spent.push(call);
                    self.failure = self.failure.take().or(outcome.err());
                    moved = true;
                }
            }
        }
        if was_running && self.running.is_empty() {
            self.step_ended = now;
            self.busy_until = now + Duration::from_millis([0, 0, 0, 1, 30, 2500][rng.usize(..6)]);
            if let Some((step, length)) = self.busy_after
                && step == self.steps
            {
                self.busy_until = now + length;
            }
            // This stands for the budget, which may ask for that at any time.
            if self.shares_links && rng.bool() {
                engine.release_private_links();
            }
            if self.exits_at_once && self.steps == steps.len() {
                self.end(Some("it exited"));
            }
            return true;
        }
        moved |= engine.tick(start + now);
        if is_closing && is_free {
            let is_drained = engine.undrained().is_empty();
            engine.send_closing();
            self.busy_until = now + Duration::from_millis(100);
            if is_drained {
                self.end(None);
            }
        }
        moved
    }
}
