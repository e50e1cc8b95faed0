//! The other end of a FIFO whose peer is reached over a link.
//!
//! The proxy takes the place of the peer's device: it waits for the flags that this rank's device
//! raises, and raises those that the device waits for. Every slot can be in flight at once.

use std::{collections::VecDeque, sync::Arc};

use oxccl_engine::{ProxyContext, ProxyOp, RequestId, Transfer};
use oxccl_link::RawBuf;

use crate::{
    call_table::{CallRecord, ProxyMsg, ProxyMsgKind},
    fifo::Fifo,
    flag::{CALL_INCREMENT, RAISED},
    slot_flags::SlotFlags,
};

/// The proxy's work for a call that the device has begun.
struct ActiveArgs {
    record: Arc<CallRecord>,
    work_index: usize,
    next: usize,
    counter: u64,
}

enum InFlightOp {
    Step(ProxyOp),
    Piece(RequestId),
}

/// A message that has its slot.
struct InFlightMsg {
    /// Its number in the FIFO.
    number: u64,
    message: ProxyMsg,
    /// Its stamp, with any counter added.
    stamp: u64,
    op: InFlightOp,
}

pub(crate) struct FifoProxy {
    fifo: Fifo,
    /// How many messages the proxy has started on.
    started: u64,
    queued: VecDeque<ActiveArgs>,
    in_flight: VecDeque<InFlightMsg>,
}

impl FifoProxy {
    pub(crate) fn new(fifo: Fifo) -> Self {
        Self { fifo, started: 0, queued: VecDeque::new(), in_flight: VecDeque::new() }
    }

    /// Queues the work of the call that began with the queue's counter at `counter`.
    pub(crate) fn add(&mut self, record: Arc<CallRecord>, work_index: usize, counter: u64) {
        self.queued.push_back(ActiveArgs { record, work_index, next: 0, counter });
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.queued.is_empty() || self.is_waiting()
    }

    /// Whether the proxy waits for the peer, and not for the device.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Progresses the messages, and returns how many completed.
    pub(crate) fn poll(&mut self, context: &mut ProxyContext<'_>) -> u64 {
        // Start messages in order. A link takes the bytes of one operation at a time.
        while self.in_flight.back_mut().is_none_or(|last| match &mut last.op {
            // SAFETY: the slot is the proxy's until it raises the flag, and outlasts the links.
            InFlightOp::Step(op) => unsafe { context.progress(op) },
            InFlightOp::Piece(_) => true,
        }) && let Some(next) = self.start(context)
        {
            self.in_flight.push_back(next);
        }

        // Hand the slots of completed messages back to the device.
        let mut completed = 0;
        while let Some(InFlightMsg { number, message, stamp, .. }) =
            self.in_flight.pop_front_if(|first| match &first.op {
                InFlightOp::Step(op) => context.is_complete(op),
                InFlightOp::Piece(request_id) => context.is_over(*request_id),
            })
        {
            match (self.kernel_plan_flags(), self.fifo.key.sends) {
                (Some(flags), true) => flags.finish_reading(number),
                (Some(flags), false) => flags.send(number, stamp, message.slices),
                (None, true) => self.fifo.flags(message.slot).0.raise(RAISED),
                (None, false) => self.fifo.flags(message.slot).0.raise(stamp),
            }
            completed += 1;
        }
        completed
    }

    fn kernel_plan_flags(&self) -> Option<SlotFlags> {
        self.fifo.kernel_plan?.flags
    }

    /// Takes the slot of the next message, if the device is done with that slot.
    fn take_slot(&self, message: &ProxyMsg) -> Option<usize> {
        let Some(flags) = self.kernel_plan_flags() else {
            return self.fifo.flags(message.slot).1.take().map(|_| message.slot);
        };
        let is_ready = match self.fifo.key.sends {
            true => flags.has_come(self.started, message.slices),
            false => flags.has_room(self.started),
        };
        is_ready.then(|| flags.slot(self.started))
    }

    /// Starts on the next message, if the device is done with its slot.
    fn start(&mut self, context: &mut ProxyContext<'_>) -> Option<InFlightMsg> {
        let active = self.queued.front()?;
        let messages = &active.record.proxy_work[active.work_index].messages;
        let message @ ProxyMsg { bytes, stamp, kind, .. } = messages[active.next];
        let is_last = active.next + 1 == messages.len();
        let slot = self.take_slot(&message)?;
        let peer = self.fifo.key.peer;
        let sends = self.fifo.key.sends;
        let bytes = RawBuf::new(self.fifo.address(slot, bytes).pointer(), bytes);
        let (stamp, op) = match kind {
            ProxyMsgKind::Step { step_bytes, granule, position } => {
                let description = active.record.description.expect("a step is a collective's");
                let call = (active.counter / CALL_INCREMENT, description);
                let progress = Default::default();
                let op = ProxyOp {
                    peer,
                    sends,
                    call,
                    step_bytes,
                    position,
                    granule,
                    bytes,
                    state: progress,
                };
                (stamp.wrapping_add(active.counter), InFlightOp::Step(op))
            }
            ProxyMsgKind::Piece(piece) => {
                let piece = Transfer { buffer: bytes, ..piece };
                // SAFETY: the slot is the proxy's until it raises the flag, and outlasts the links.
                (stamp, InFlightOp::Piece(unsafe { context.transfer(&piece) }))
            }
        };
        self.queued[0].next += 1;
        self.queued.pop_front_if(|_| is_last);
        self.started += 1;
        Some(InFlightMsg { number: self.started - 1, message, stamp, op })
    }
}
