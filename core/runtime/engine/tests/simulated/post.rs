//! Letters between ranks: delayed, and in order between each two.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use oxccl_link::{OobChannel, OobEvent};

use crate::network::Shared;

/// Whom a rank's letters are for. Both kinds travel in one order, as on a control connection.
#[derive(Clone, Copy)]
pub(crate) enum Channel {
    Engine,
    SharedLinks,
}

/// What is on its way from one rank to each, and when it arrives.
type Outbox = Vec<VecDeque<(Duration, Channel, OobEvent)>>;

#[derive(Clone)]
pub(crate) struct Post {
    world: Shared,
    rank: usize,
    channel: Channel,
    /// With whether the rank still sends.
    outbox: Arc<Mutex<(Outbox, bool)>>,
}

impl Post {
    pub(crate) fn new(world: &Shared, rank: usize, size: usize) -> Self {
        let outbox = (0..size).map(|_| VecDeque::new()).collect();
        let outbox = Arc::new(Mutex::new((outbox, true)));
        Self { world: world.clone(), rank, channel: Channel::Engine, outbox }
    }

    pub(crate) fn on(&self, channel: Channel) -> Self {
        Self { channel, ..self.clone() }
    }

    fn dispatch(&self, to: impl Fn(usize) -> bool, news: impl Fn() -> OobEvent) {
        let (outbox, sends) = &mut *self.outbox.lock().unwrap();
        for (rank, queue) in outbox.iter_mut().enumerate() {
            if *sends && rank != self.rank && to(rank) {
                queue.push_back((self.world.lock().arrival(), self.channel, news()));
            }
        }
    }

    /// Tells the others that this rank has gone, and sends nothing more. A death loses what is on
    /// its way.
    pub(crate) fn close(&self, death: Option<&str>) {
        if death.is_some() {
            self.outbox.lock().unwrap().0.iter_mut().for_each(VecDeque::clear);
        }
        let gone = || OobEvent::Gone { rank: self.rank, death: death.map(Into::into) };
        for channel in [Channel::Engine, Channel::SharedLinks] {
            self.on(channel).dispatch(|_| true, gone);
        }
        self.outbox.lock().unwrap().1 = false;
    }

    /// The next news from this rank that has reached rank `to`.
    pub(crate) fn arrived(&self, to: usize, now: Duration) -> Option<(Channel, OobEvent)> {
        let (_, channel, news) =
            self.outbox.lock().unwrap().0[to].pop_front_if(|it| it.0 <= now)?;
        Some((channel, news))
    }
}

impl OobChannel for Post {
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
}
