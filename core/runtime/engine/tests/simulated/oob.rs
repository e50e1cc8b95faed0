//! Control messages between ranks: delayed, and in order between each two.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use oxccl_link::{LinkEvent, OobChannel, OobEvent};

use crate::network::SharedWorld;

/// Whom a rank's control messages are for. Both kinds travel in one order, as on a control
/// connection.
#[derive(Clone, Copy)]
pub(crate) enum Recipient {
    Engine,
    SharedLinks,
}

/// What is on its way from one rank to each, and when it arrives.
type EventsInFlight = Vec<VecDeque<(Duration, Recipient, OobEvent)>>;

#[derive(Clone)]
pub(crate) struct SimOob {
    world: SharedWorld,
    rank: usize,
    queue: Recipient,
    /// With whether the rank still sends.
    sends: Arc<Mutex<(EventsInFlight, bool)>>,
}

impl SimOob {
    pub(crate) fn new(world: &SharedWorld, rank: usize, size: usize) -> Self {
        let sends = (0..size).map(|_| VecDeque::new()).collect();
        let sends = Arc::new(Mutex::new((sends, true)));
        Self { world: world.clone(), rank, queue: Recipient::Engine, sends }
    }

    pub(crate) fn on(&self, queue: Recipient) -> Self {
        Self { queue, ..self.clone() }
    }

    fn dispatch(&self, to: impl Fn(usize) -> bool, event: impl Fn() -> OobEvent) {
        let (in_flight, sends) = &mut *self.sends.lock().unwrap();
        for (rank, queue) in in_flight.iter_mut().enumerate() {
            if *sends && rank != self.rank && to(rank) {
                queue.push_back((self.world.lock().arrival(), self.queue, event()));
            }
        }
    }

    /// Tells the others that this rank has gone, and sends nothing more. A death loses what is on
    /// its way.
    pub(crate) fn close(&self, death: Option<&str>) {
        if death.is_some() {
            self.sends.lock().unwrap().0.iter_mut().for_each(VecDeque::clear);
        }
        let gone = || OobEvent::Gone { rank: self.rank, death: death.map(Into::into) };
        for queue in [Recipient::Engine, Recipient::SharedLinks] {
            self.on(queue).dispatch(|_| true, gone);
        }
        self.sends.lock().unwrap().1 = false;
    }

    /// The next event from this rank that has reached rank `to`.
    pub(crate) fn arrived(&self, to: usize, now: Duration) -> Option<(Recipient, OobEvent)> {
        let (_, queue, event) = self.sends.lock().unwrap().0[to].pop_front_if(|it| it.0 <= now)?;
        Some((queue, event))
    }
}

impl OobChannel for SimOob {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        self.dispatch(
            |rank| rank == to,
            || OobEvent::Message { from: self.rank, bytes: bytes.clone() },
        );
    }

    fn announce(&self, bytes: Vec<u8>) {
        self.dispatch(|_| true, || OobEvent::Announcement(bytes.clone()));
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank}")
    }

    fn count(&self, _: usize, event: LinkEvent) {
        self.world.lock().events.push((self.rank, event));
    }
}
