//! The engine's side of the GPU proxy. As in NCCL, a device runs its own calls, and a proxy on the
//! CPU moves its messages to the peers that the device cannot reach.
//!
//! The engine sends a proxy's messages in the same frames as a host rank would, and applies the
//! same deadlines to the device's waits as to its own.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use oxccl_abi::{Collective, Event};
use oxccl_link::{
    Completion, DeviceRange, LinkClass, LinkError, Outgoing, RawBuf, SendPattern, Transports,
};
use oxccl_select::CallDescription;

use super::{Engine, RequestId};
use crate::{
    CommError, ErrorKind, Transfer, event_time,
    flight_recorder::FlightRecorder,
    schedule::{StepKey, step_match_info},
    watchdog::{Stall, StalledWait},
};

/// How often a proxy is asked what its device waits for.
const STALL_CHECK_PERIOD: Duration = Duration::from_millis(5);

/// Moves the messages of a device's calls. No method blocks.
pub trait Proxy: Send {
    /// Progresses the proxy's messages.
    fn poll(&mut self, context: &mut ProxyContext<'_>);

    /// What the device waits for, if it waits for any peer.
    fn waiting(&mut self, context: &mut ProxyContext<'_>) -> Option<ProxyWait>;

    /// Whether the proxy needs polling.
    fn is_busy(&self) -> bool;

    /// Whether the device may need the proxy at any moment. A device cannot wake a thread.
    fn must_spin(&self) -> bool;

    /// Aborts the device's calls, now that the engine has failed and its links are closed. The
    /// proxy is then dropped.
    fn stop(&mut self, failure: &CommError);
}

/// A peer that a device waits for.
#[derive(Clone, Copy, Debug)]
pub struct AwaitedPeer {
    /// The peer's rank.
    pub peer: usize,
    /// Whether the wait is in a collective, or in a send or a receive.
    pub class: LinkClass,
    /// Whether it is for a message, and not for room.
    pub receives: bool,
}

/// What a device waits for.
#[derive(Debug)]
pub struct ProxyWait {
    /// Changes whenever the device makes progress.
    pub progress_count: u64,
    /// The device's latest collective, with its number.
    pub call: Option<(u64, CallDescription)>,
    /// One or more peers.
    pub peers: Vec<AwaitedPeer>,
}

/// One round of one step's messages, which the proxy sends or receives for the device.
#[derive(Debug)]
pub struct ProxyOp {
    /// The other rank.
    pub peer: usize,
    /// Whether this rank sends the message.
    pub sends: bool,
    /// The collective, with its number.
    pub call: (u64, CallDescription),
    /// The bytes of the step in all rounds.
    pub step_bytes: usize,
    /// The step's position among those of the plan that have this peer and direction.
    pub position: usize,
    /// Each frame holds a whole number of granules of this many bytes.
    pub granule: usize,
    /// The bytes that have not been sent or received yet.
    pub bytes: RawBuf,
    /// How far the operation has got. It starts as the default.
    pub state: ProxyOpState,
}

/// How far a [`ProxyOp`] has got.
#[derive(Debug, Default)]
pub struct ProxyOpState {
    is_transferred: bool,
    completion: Completion,
}

/// The size of a call among `size` ranks, as far as its description tells.
fn bytes_of(call: &CallDescription, size: usize) -> u64 {
    use Collective as C;
    let has_blocks = [C::ALL_GATHER, C::REDUCE_SCATTER, C::GATHER, C::SCATTER, C::ALL_TO_ALL];
    let blocks = if has_blocks.contains(&call.collective()) { size as u64 } else { 1 };
    call.count() * call.element_size() * blocks
}

pub(super) struct ProxyState {
    proxy: Box<dyn Proxy>,
    stall: Stall,
    next_check: Option<Instant>,
}

/// What a proxy may do with its engine. The engine handles any error, and nothing moves after one.
pub struct ProxyContext<'a>(&'a mut Engine);

impl ProxyContext<'_> {
    /// Records that the collective with this number has begun, for peers that ask. It counts as
    /// over except while the device waits in it.
    pub fn record(&mut self, sequence: u64, call: &CallDescription) {
        let FlightRecorder { history, calls, .. } = &*self.0.control.recorder;
        if let Some(unseen) = sequence.checked_sub(history.latest() + 1) {
            calls.add_unseen(unseen);
            calls
                .add_collective(call.collective(), bytes_of(call, self.0.context.comm.hosts.len()));
        }
        self.0.collectives.history_writer.record_seen(history, sequence, call);
        history.finish(sequence);
    }

    /// Gives profilers an event that has just been seen.
    pub fn emit(&mut self, event: &Event<'_>) {
        if let Some(profiling) = &mut self.0.profiling {
            profiling.profilers.emit(event_time(), event);
        }
    }

    /// Notes that there is likely to be more to do soon.
    pub fn note_progress(&mut self) {
        self.0.context.links.resources.progress_count += 1;
    }

    /// Allows operations and transfers of more than [`BUFFERED_BYTES`](oxccl_abi::BUFFERED_BYTES)
    /// to use a device's memory.
    ///
    /// # Safety
    /// The memory and its dma-buf must last until the proxy is stopped.
    pub unsafe fn add_device_range(&mut self, range: DeviceRange) {
        // SAFETY: the caller keeps the memory until the proxy stops, and the links close before
        // that.
        unsafe { self.0.context.links.resources.devices.add(range) };
    }

    /// Progresses an operation. Returns whether the next operation with that peer, in that
    /// direction, may start.
    ///
    /// # Safety
    /// Its bytes must be valid, and otherwise unused, until it is complete or the proxy is stopped.
    pub unsafe fn progress(&mut self, op: &mut ProxyOp) -> bool {
        while !op.state.is_transferred && self.0.is_healthy() {
            // SAFETY: the caller keeps the bytes valid until the operation is complete.
            match unsafe { self.progress_frame(op) } {
                Ok(Some(moved)) => {
                    op.bytes = op.bytes.skip(moved);
                    op.state.is_transferred = op.bytes.size() == 0;
                }
                Ok(None) => break,
                Err(error) => self.0.link_failed(op.peer, error),
            }
        }
        op.state.is_transferred
    }

    /// # Safety
    /// As for [`Self::progress`].
    unsafe fn progress_frame(&mut self, op: &mut ProxyOp) -> Result<Option<usize>, LinkError> {
        let ProxyOp { peer, call: (sequence, call), step_bytes, granule, bytes, .. } = *op;
        let key = StepKey::new(op.position, step_bytes);
        let match_info = step_match_info(0, sequence, key.signature(call.signature()));

        let index = self.0.context.links.get_or_add(peer, LinkClass::Collective);
        let (link, resources) = self.0.context.links.get(index);
        if op.sends {
            let outgoing = Outgoing {
                granule,
                total_bytes: step_bytes,
                is_result: true,
                ..Outgoing::new(match_info, bytes, SendPattern::Exchange)
            };
            // SAFETY: the caller keeps the bytes valid until `is_complete`, which waits for the
            // send.
            return unsafe { link.send(resources, &outgoing, &mut op.state.completion) };
        }
        match link.peek(resources)? {
            None => Ok(None),
            Some(head) if head.match_info != match_info => {
                self.0.query_call(peer, (sequence, call), Some((head.match_info, key)));
                Ok(None)
            }
            Some(head) if head.len > bytes.size() => {
                self.0.wrong_chunk(peer, head.len, bytes.size());
                Ok(None)
            }
            // SAFETY: the caller keeps the bytes valid and unused until they are all received.
            Some(_) => unsafe { link.read(resources, bytes) },
        }
    }

    /// Whether the links have finished with an operation's memory.
    pub fn is_complete(&mut self, op: &ProxyOp) -> bool {
        let index = self.0.context.links.get_or_add(op.peer, LinkClass::Collective);
        let (link, resources) = self.0.context.links.get(index);
        op.state.is_transferred && link.is_complete(resources, op.state.completion)
    }

    /// Queues a send, or a receive of the peer's next message.
    ///
    /// # Safety
    /// As for [`Self::progress`], until it is over.
    pub unsafe fn transfer(&mut self, transfer: &Transfer) -> RequestId {
        self.note_progress();
        // SAFETY: the caller keeps the buffer valid until the transfer is over.
        unsafe { self.0.submit_transfer(transfer) }
    }

    /// Whether a transfer has succeeded. It returns true only once.
    pub fn is_over(&mut self, request_id: RequestId) -> bool {
        self.0.piece_is_over(request_id)
    }

    /// Fails the communicator, because a message that the device received directly `from` a peer
    /// was not the one expected in `call`, its latest collective, or in a receive.
    pub fn report_wrong_message(
        &mut self,
        from: AwaitedPeer,
        call: Option<(u64, CallDescription)>,
    ) {
        let engine = &mut *self.0;
        let peer = from.peer;
        match call.filter(|_| from.class == LinkClass::Collective) {
            _ if !engine.is_healthy() => {}
            Some((sequence, call)) => engine.query_call(peer, (sequence, call), None),
            None => {
                let [me, other] =
                    [engine.context.comm.rank, peer].map(|rank| engine.context.oob.name(rank));
                let text = format!(
                    "the next message from {other} differs in tag, type or length from what {me} \
                     expects. On a device, sends and receives match in order"
                );
                engine.fail(CommError { kind: ErrorKind::Mismatch, rank: peer, text });
            }
        }
    }
}

impl Engine {
    /// Makes `proxy` serve all of this rank's calls, over links that are made from `transports`. No
    /// rank may have made a call yet.
    pub fn attach_proxy(&mut self, proxy: Box<dyn Proxy>, transports: Arc<Transports>) {
        self.context.replace_transports(transports);
        self.tagged.in_order = vec![true; self.context.comm.hosts.len()];
        self.proxy_state =
            Some(Box::new(ProxyState { proxy, stall: Stall::default(), next_check: None }));
        self.stop_proxy();
    }

    /// Whether the thread that polls the engine must not sleep, since a device may need its proxy.
    pub fn must_spin(&self) -> bool {
        self.proxy_state.as_ref().is_some_and(|it| it.proxy.must_spin())
    }

    pub(super) fn proxy_has_work(&self) -> bool {
        self.proxy_state.as_ref().is_some_and(|it| it.proxy.is_busy())
    }

    /// Stops the proxy, if the engine has failed.
    pub(super) fn stop_proxy(&mut self) {
        if let Some(failure) = &self.failure
            && let Some(mut proxy_state) = self.proxy_state.take()
        {
            proxy_state.proxy.stop(failure);
        }
    }

    /// Runs `work`, unless the engine has failed or has a pending failure.
    fn with_proxy<T>(&mut self, work: impl FnOnce(&mut ProxyState, &mut Self) -> T) -> Option<T> {
        let mut proxy_state = self.proxy_state.take()?;
        let answer = self.is_healthy().then(|| work(&mut proxy_state, self));
        self.proxy_state = Some(proxy_state);
        self.stop_proxy();
        answer
    }

    #[inline(never)]
    pub(super) fn poll_proxy(&mut self) {
        self.with_proxy(|proxy_state, engine| {
            engine.context.links.replenish_pool();
            proxy_state.proxy.poll(&mut ProxyContext(engine));
        });
    }

    pub(super) fn check_proxy_stall(&mut self, now: Instant) -> Result<(), CommError> {
        self.with_proxy(|proxy_state, engine| engine.check_stall_of(proxy_state, now))
            .unwrap_or(Ok(()))
    }

    fn check_stall_of(
        &mut self,
        proxy_state: &mut ProxyState,
        now: Instant,
    ) -> Result<(), CommError> {
        if proxy_state.next_check.is_some_and(|check| now < check) {
            return Ok(());
        }
        proxy_state.next_check = Some(now + STALL_CHECK_PERIOD);
        let waiting = proxy_state.proxy.waiting(&mut ProxyContext(self));
        let stall = &mut proxy_state.stall;
        let recorder = &self.control.recorder;
        let Some(ProxyWait { progress_count, call, peers }) = waiting else {
            *stall = Stall::default();
            self.watchdog.end_wait(None, recorder);
            recorder.history.finish(recorder.history.latest());
            return Ok(());
        };
        let call = call.filter(|_| peers.iter().any(|peer| peer.class == LinkClass::Collective));
        call.inspect(|call| recorder.history.finish(call.0 - 1));
        let lasted = stall.lasted;
        let timeout = self.context.comm.timeout;
        let is_due = self.watchdog.is_due((None, stall, progress_count), timeout, recorder, now);
        let distinct = BTreeSet::from_iter(peers.iter().map(|it| it.peer));
        recorder.add_wait(distinct.into_iter(), stall.lasted.saturating_sub(lasted));
        if !is_due {
            return Ok(());
        }
        let what = call.map_or("a send or receive".into(), |call| call.1.numbered(call.0));
        // The watchdog identifies peers by their links, and an unused link costs little.
        let link = |&AwaitedPeer { peer, class, receives }| {
            (self.context.links.get_or_add(peer, class), receives)
        };
        let links = peers.iter().map(link).collect();
        let sequence = call.map(|call| call.0);
        let wait = StalledWait { waiter: None, stall, is_awaited: true, what, sequence, links };
        self.watchdog.check_stall(wait, &mut self.context, recorder, now)
    }
}
