//! The proxy of one device, which runs inside the engine. It moves the messages of the proxied
//! FIFOs, reports what the device waits for, and stops the device when the communicator fails. It
//! makes no call to a driver, so no driver can block it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{
            Ordering::{Acquire, Release, SeqCst},
            fence,
        },
    },
    time::{Duration, Instant},
};

use oxccl_engine::{AwaitedPeer, CommError, Proxy, ProxyContext, ProxyWait};
use oxccl_os::lock;
use oxccl_select::CallDescription;

use crate::{
    call_table::{CallTable, ProxyArgs},
    fifo::{Fifo, FifoKey},
    fifo_proxy::FifoProxy,
    flag::{CALL_INCREMENT, RAISED},
    hold_monitor,
    profiling::DeviceEvents,
    resources::{DeviceResources, Tables},
    shutdown::ShutdownStage,
};

/// How long the proxy keeps polling for a graph's next call. The host cannot see a graph being
/// launched, and one launch is likely to be followed soon by another.
const SPIN_AFTER_REPLAY: Duration = Duration::from_secs(1);

pub(crate) struct DeviceProxy {
    resources: Arc<DeviceResources>,
    /// The FIFOs that have work, and those that have had.
    proxies: BTreeMap<FifoKey, FifoProxy>,
    idle: BTreeMap<FifoKey, FifoProxy>,
    /// How many requests of kernel plans it has taken.
    requests: u64,
    /// When it last took the request of a graph's call.
    replayed_at: Option<Instant>,
    /// How many messages they have completed.
    completed: u64,
    /// The number of the latest collective that the device began, and what it was.
    latest: (u64, Option<CallDescription>),
    /// How many collectives had been replayed when an eager collective was last seen to begin.
    replays: u64,
    /// Present if a profiler follows the device.
    events: Option<DeviceEvents>,
}

fn awaited(FifoKey { peer, class, sends }: FifoKey) -> AwaitedPeer {
    AwaitedPeer { peer, class, receives: !sends }
}

impl DeviceProxy {
    pub(crate) fn new(resources: Arc<DeviceResources>, is_profiled: bool) -> Self {
        Self {
            resources,
            proxies: BTreeMap::new(),
            idle: BTreeMap::new(),
            requests: 0,
            replayed_at: None,
            completed: 0,
            latest: (0, None),
            replays: 0,
            events: is_profiled.then(DeviceEvents::default),
        }
    }

    fn call(&self) -> Option<(u64, CallDescription)> {
        self.latest.1.map(|description| (self.latest.0, description))
    }

    /// Records in the rank's history the collectives that have begun since the last poll.
    fn record_started_calls(&mut self, call_table: &CallTable, context: &mut ProxyContext<'_>) {
        let current = self.resources.status.current.value();
        let sequence = current / CALL_INCREMENT;
        let number = current % CALL_INCREMENT;
        if sequence <= self.latest.0 {
            return;
        }
        let description = call_table.get(number).and_then(|record| record.description);
        if let Some((count, _)) = call_table.back_from(number).next() {
            // The calls that were missed are known too, unless graph replays came among them.
            let replays = sequence - count;
            if std::mem::replace(&mut self.replays, replays) == replays {
                let missed = call_table.back_from(number).skip(1);
                let missed: Vec<_> = missed.take_while(|m| m.0 + replays > self.latest.0).collect();
                missed.iter().rev().for_each(|(count, call)| context.record(count + replays, call));
            }
        }
        description.inspect(|description| context.record(sequence, description));
        self.latest = (sequence, description);
    }

    /// The counter and the number of the next call for which the device has asked.
    fn take_request(&mut self) -> Option<u64> {
        let DeviceResources { status, fifo_table, .. } = &*self.resources;
        let Some(table) = fifo_table else {
            return status.proxy_request.take().inspect(|_| status.proxy_ready.raise(RAISED));
        };
        let flags = table.requests;
        let request = flags.has_come(self.requests, 1).then(|| flags.stamp(self.requests))?;
        flags.finish_reading(self.requests);
        self.requests += 1;
        Some(request)
    }

    /// Queues the work of the calls for which the device has asked.
    fn accept_requests(&mut self, call_table: &mut CallTable, context: &mut ProxyContext<'_>) {
        while let Some(request) = self.take_request() {
            let number = request % CALL_INCREMENT;
            if !call_table.note_request(number) {
                self.replayed_at = Some(Instant::now());
            }
            context.note_progress();
            let Some(record) = call_table.get(number) else { continue };
            for (index, ProxyArgs { fifo, .. }) in record.proxy_work.iter().enumerate() {
                let resume = || self.idle.remove(&fifo.key).unwrap_or(FifoProxy::new(*fifo));
                let proxy = self.proxies.entry(fifo.key).or_insert_with(resume);
                proxy.add(record.clone(), index, request - number);
            }
        }
    }

    /// Whether a local peer has yet to read something that this rank sent, and still may.
    fn is_undrained(&self, fifo: &Fifo, unread: &[FifoKey]) -> bool {
        let peer = self.resources.local_peers.get(&fifo.key.peer);
        fifo.key.sends
            && peer.is_some_and(|peer| peer.stage() == ShutdownStage::Working)
            && (unread.contains(&fifo.key) || fifo.wait_flags().any(|free| free.value() == 0))
    }
}

impl Proxy for DeviceProxy {
    fn poll(&mut self, context: &mut ProxyContext<'_>) {
        let resources = self.resources.clone();
        let status = resources.status;
        let is_leaving = resources.is_leaving.load(Acquire);
        let done = status.done.value();
        let stopped_at = status.stopped_at.op();
        if let Some(events) = &mut self.events {
            // Read the word first, so that every call that it can name is among those taken. A
            // device that has stopped passes its calls without running them.
            let words = (status.current.value(), if stopped_at == 0 { done } else { 0 });
            let new = std::mem::take(&mut lock(&resources.tables).call_table.unreported);
            events.report(new, words, context);
        }
        {
            let Tables { call_table, ranges, .. } = &mut *lock(&resources.tables);
            // SAFETY: the ranges belong to the resources, which this proxy keeps alive.
            ranges.drain(..).for_each(|range| unsafe { context.add_device_range(range) });
            self.record_started_calls(call_table, context);
            self.accept_requests(call_table, context);
            call_table.retire(done);
        }
        self.idle.extend(self.proxies.extract_if(.., |_, proxy| {
            self.completed += proxy.poll(context);
            !proxy.is_busy()
        }));

        // A device stops by itself only at a flag with the wrong value, which is a mismatch.
        if stopped_at == 0 && !is_leaving {
            return;
        }
        let Tables { fifos, unread, .. } = &*lock(&resources.tables);
        let is_undrained = |fifo| self.is_undrained(fifo, unread);
        if let Some(fifo) = fifos.values().find(|fifo| fifo.has_address(stopped_at)) {
            context.report_wrong_message(awaited(fifo.key), self.call());
        } else if self.proxies.is_empty() && !fifos.values().any(is_undrained) {
            resources.is_drained.store(is_leaving, Release);
        }
    }

    fn waiting(&mut self, context: &mut ProxyContext<'_>) -> Option<ProxyWait> {
        let resources = self.resources.clone();
        let Tables { call_table, fifos, unread, .. } = &mut *lock(&resources.tables);
        let abandoned = call_table.abandoned();
        self.accept_requests(call_table, context);
        call_table.forget(abandoned);

        let is_leaving = resources.is_leaving.load(Acquire);
        let is_blocking = |fifo: &&Fifo| {
            fifo.is_awaited()
                || self.proxies.get(&fifo.key).is_some_and(FifoProxy::is_waiting)
                || is_leaving && self.is_undrained(fifo, unread)
        };
        let peers: Vec<AwaitedPeer> =
            fifos.values().filter(is_blocking).map(|p| awaited(p.key)).collect();
        let counts = fifos.values().map(Fifo::ended_waits).chain([self.latest.0]);
        let progress_count = counts.fold(self.completed, u64::wrapping_add);
        (!peers.is_empty()).then_some(ProxyWait { progress_count, call: self.call(), peers })
    }

    fn is_busy(&self) -> bool {
        let DeviceResources { tables, is_leaving, is_drained, .. } = &*self.resources;
        let call_table = &lock(tables).call_table;
        !self.proxies.is_empty()
            || call_table.has_eager()
            || call_table.has_captured()
            || is_leaving.load(Acquire) && !is_drained.load(Acquire)
    }

    fn must_spin(&self) -> bool {
        !self.proxies.is_empty()
            || lock(&self.resources.tables).call_table.awaits_request()
            || self.events.as_ref().is_some_and(DeviceEvents::is_waiting)
            || self.replayed_at.is_some_and(|time| time.elapsed() < SPIN_AFTER_REPLAY)
    }

    fn stop(&mut self, failure: &CommError) {
        self.resources.status.abort.store(1);

        // Order the abort before the raising of the flags, so that a woken wait sees it.
        fence(SeqCst);
        self.resources.hold.fail(failure, self.resources.has_interrupted_calls());
        self.resources.end_waits();
        hold_monitor::watch(self.resources.clone());
    }
}
