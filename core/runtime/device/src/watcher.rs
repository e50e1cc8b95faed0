//! Follows a device from inside the engine: runs the proxies, says what the device waits for, and
//! stops it when the communicator fails. It makes no call to a driver, so none can hold it up.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{
            Ordering::{Acquire, Release, SeqCst},
            fence,
        },
    },
};

use oxccl_engine::{AwaitedPeer, CommError, Proxy, ProxyContext, ProxyWait};
use oxccl_os::lock;
use oxccl_select::Description;

use crate::{
    estate::{Books, Estate},
    flag::{CALL, RAISED},
    ledger::Ledger,
    pipe::{Pipe, Way},
    proxy::ProxyQueues,
    stage::Stage,
    watchdog,
};

pub(crate) struct Watcher {
    estate: Arc<Estate>,
    /// Those that have work.
    proxies: BTreeMap<Way, ProxyQueues>,
    /// How many messages they have carried.
    carried: u64,
    /// The number of the latest collective that the device began, and what it was.
    latest: (u64, Option<Description>),
    /// How many collectives had been replayed when it last saw an eager one begin.
    replays: u64,
}

fn awaited(Way { peer, lane, sends }: Way) -> AwaitedPeer {
    AwaitedPeer { peer, class: lane, receives: !sends }
}

impl Watcher {
    pub(crate) fn new(estate: Arc<Estate>) -> Self {
        Self { estate, proxies: BTreeMap::new(), carried: 0, latest: (0, None), replays: 0 }
    }

    fn call(&self) -> Option<(u64, Description)> {
        self.latest.1.map(|identity| (self.latest.0, identity))
    }

    /// Enters in the rank's history the collectives that have begun since the last look.
    fn follow(&mut self, ledger: &Ledger, ports: &mut ProxyContext<'_>) {
        let current = self.estate.dials.current.value();
        let (sequence, number) = (current / CALL, current % CALL);
        if sequence <= self.latest.0 {
            return;
        }
        let identity = ledger.get(number).and_then(|record| record.identity);
        if let Some((count, _)) = ledger.back_from(number).next() {
            // Those that were missed are known too, unless replays came among them.
            let replays = sequence - count;
            if std::mem::replace(&mut self.replays, replays) == replays {
                let missed = ledger.back_from(number).skip(1);
                let missed: Vec<_> = missed.take_while(|m| m.0 + replays > self.latest.0).collect();
                missed.iter().rev().for_each(|(count, call)| ports.record(count + replays, call));
            }
        }
        identity.inspect(|identity| ports.record(sequence, identity));
        self.latest = (sequence, identity);
    }

    /// Takes on the errands of a call that has rung.
    fn answer(&mut self, ledger: &Ledger, ports: &mut ProxyContext<'_>) {
        let Some(rung) = self.estate.dials.bell.take() else { return };
        let number = rung % CALL;
        if let Some(record) = ledger.get(number) {
            for (index, errand) in record.errands.iter().enumerate() {
                let proxy = self
                    .proxies
                    .entry(errand.pipe.way)
                    .or_insert_with(|| ProxyQueues::new(errand.pipe));
                proxy.add(record.clone(), index, rung - number);
            }
        }
        self.estate.dials.heard.raise(RAISED);
        ports.note_progress();
    }

    /// Whether a neighbour has yet to read something from this rank's memory, and may still.
    fn is_undrained(&self, pipe: &Pipe) -> bool {
        let neighbour = self.estate.neighbours.get(&pipe.way.peer);
        pipe.way.sends
            && neighbour.is_some_and(|neighbour| neighbour.stage() == Stage::Working)
            && pipe.gates().any(|free| free.value() == 0)
    }
}

impl Proxy for Watcher {
    fn poll(&mut self, ports: &mut ProxyContext<'_>) {
        let estate = self.estate.clone();
        let (dials, is_leaving) = (estate.dials, estate.is_leaving.load(Acquire));
        // What these say is over has rung, if it was going to.
        let (done, stopped_at) = (dials.done.value(), dials.stopped_at.load());
        {
            let Books { ledger, ranges, .. } = &mut *lock(&estate.books);
            // SAFETY: the ranges are the estate's, which the watcher shares.
            ranges.drain(..).for_each(|range| unsafe { ports.add_device_range(range) });
            self.follow(ledger, ports);
            self.answer(ledger, ports);
            ledger.retire(done);
        }
        self.proxies.retain(|_, proxy| {
            self.carried += proxy.poll(ports);
            proxy.is_busy()
        });
        if stopped_at == 0 && !is_leaving {
            return;
        }
        let pipes = &lock(&estate.books).pipes;
        let is_culprit = |pipe: &&Pipe| pipe.gates().any(|flag| flag.device() == stopped_at);
        if let Some(pipe) = pipes.values().find(is_culprit) {
            ports.report_wrong_message(awaited(pipe.way), self.call());
        } else if self.proxies.is_empty() && !pipes.values().any(|pipe| self.is_undrained(pipe)) {
            estate.is_settled.store(is_leaving, Release);
        }
    }

    fn waiting(&mut self, ports: &mut ProxyContext<'_>) -> Option<ProxyWait> {
        let estate = self.estate.clone();
        let Books { ledger, pipes, .. } = &mut *lock(&estate.books);
        let abandoned = ledger.abandoned();
        self.answer(ledger, ports);
        ledger.forget(abandoned);

        let is_leaving = estate.is_leaving.load(Acquire);
        let holds_up = |pipe: &&Pipe| {
            pipe.gates().any(|flag| flag.is_awaited())
                || self.proxies.get(&pipe.way).is_some_and(ProxyQueues::is_waiting)
                || is_leaving && self.is_undrained(pipe)
        };
        let peers: Vec<AwaitedPeer> =
            pipes.values().filter(holds_up).map(|p| awaited(p.way)).collect();
        let turns = pipes.values().flat_map(Pipe::gates).map(|flag| flag.turns());
        let moves = turns.fold(self.carried, u64::wrapping_add);
        (!peers.is_empty()).then_some(ProxyWait { progress_count: moves, call: self.call(), peers })
    }

    fn is_busy(&self) -> bool {
        let Estate { books, is_leaving, is_settled, .. } = &*self.estate;
        let ledger = &lock(books).ledger;
        !self.proxies.is_empty()
            || ledger.has_eager()
            || ledger.has_captured()
            || is_leaving.load(Acquire) && !is_settled.load(Acquire)
    }

    fn stop(&mut self, failure: &CommError) {
        self.estate.dials.abort.store(1);
        fence(SeqCst);
        self.estate.hold.fail(failure, self.estate.has_cut_calls_short());
        self.estate.end_waits();
        watchdog::watch(self.estate.clone());
    }
}
