//! The protocol on a connection: ordered messages in both directions, over reliable queue pairs.
//!
//! A small message is sent eagerly, into one of the slots that the peer keeps posted. For a large
//! message, the receiver advertises its buffer in a [`ClearToSend`]. The sender writes into that
//! buffer with RDMA, and then sends [`MessageKind::Written`]. All sends use the first queue pair.
//! Any other queue pairs only carry *stripes* of the RDMA writes.
//!
//! If either end cannot pin its buffer, a large message goes through the slots too, in *fragments*.

mod credits;
mod pieces;
mod qps;
mod receive;
mod send;
mod slots;
#[cfg(test)]
mod tests;

use std::{
    ptr,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use oxccl_sdk::{Error, Result};

use self::{
    credits::Credits,
    qps::{CompletionId, QpSet, WorkId},
    receive::ReceiveState,
    send::SendState,
    slots::{SMALL, Slots},
};
use crate::{
    advice,
    queues::{Opcode, Queues, Sge, WorkCompletion},
    regions::Registrations,
};

const SMALL_CREDITS: u8 = 16;
const CTS_CREDITS: u8 = 4;

/// How many of the oldest receives may be advertised. This bounds the stripe ends and the
/// [`MessageKind::Written`] messages that can arrive before the receiver has seen them.
pub(crate) const MAX_ADVERTISED: usize = 4;

/// The receives that the first queue pair keeps posted: enough for everything that the peer may
/// send. There is a term for each [`MessageKind`] but fragments.
pub(crate) const SLOTS: usize = SMALL_CREDITS as usize
    + CTS_CREDITS as usize
    + MAX_ADVERTISED
    + (Credits::<SMALL_CREDITS>::MAX_CREDIT_MESSAGES
        + Credits::<CTS_CREDITS>::MAX_CREDIT_MESSAGES
        + 1)
    + 1;

/// A peer that has been silent for this long is probed, because an end that only receives gets no
/// error when the path or the peer dies.
const PROBE_AFTER: Duration = Duration::from_secs(1);

/// How often a connection on which nothing completes reads the adapter's asynchronous events.
const READ_EVENTS_EVERY: Duration = Duration::from_millis(100);

/// The number of empty polls between readings of the clock.
const POLLS_PER_CLOCK_READ: u32 = 16;

/// What a send holds. The immediate data has this kind, and the credits of each type that it
/// returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MessageKind {
    Small,
    /// A [`ClearToSend`].
    ClearToSend,
    /// The size of the large message that has been written.
    Written,
    /// Only credits. The connecting end also sends one to show that it is connected.
    Credits,
    Close,
    /// A part of a large message, whose last part is sent as [`Self::Small`]. It takes the same
    /// credits.
    Fragment,
}

impl MessageKind {
    const ALL: [Self; 6] =
        [Self::Small, Self::ClearToSend, Self::Written, Self::Credits, Self::Close, Self::Fragment];
}

/// Advertises the buffer for the message with this number, in case that message is large.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct ClearToSend {
    number: u32,
    key: u32,
    /// 0 if the buffer is not pinned.
    address: u64,
    size: u64,
}

impl ClearToSend {
    fn asks_for_fragments(&self) -> bool {
        self.address == 0
    }
}

pub(crate) struct RdmaChannel<Q> {
    /// Declared first, so that the adapter stops before the memory that it uses is freed.
    qps: QpSet<Q>,
    slots: Slots,
    sender: SendState,
    receiver: ReceiveState,
    pub(crate) registrations: Registrations,
    small_credits: Credits<SMALL_CREDITS>,
    cts_credits: Credits<CTS_CREDITS>,
    /// The number of sends of any kind that have been posted.
    messages_posted: usize,
    /// Whether anything has completed, which shows that both ends are connected.
    is_open: bool,
    peer_has_left: bool,
    empty_polls: u32,
    silent_since: Option<Instant>,
    events_read_at: Instant,
    probe: Option<WorkId>,
}

impl<Q: Queues> RdmaChannel<Q> {
    /// Posts the receives on queue pairs that are not connected yet.
    pub(crate) fn new(queues: Q) -> Result<Self> {
        let mut channel = Self {
            slots: Slots::new(&queues)?,
            qps: QpSet::new(queues),
            sender: SendState::new(),
            receiver: ReceiveState::new(),
            registrations: Registrations::default(),
            small_credits: Credits::new(),
            cts_credits: Credits::new(),
            messages_posted: 0,
            is_open: false,
            peer_has_left: false,
            empty_polls: 0,
            silent_since: None,
            events_read_at: Instant::now(),
            probe: None,
        };
        (0..SLOTS).try_for_each(|slot| channel.post_slot(slot))?;
        for qp in 1..channel.qps.limits.qps {
            (0..MAX_ADVERTISED).try_for_each(|_| channel.post_stripe_receive(qp))?;
        }
        Ok(channel)
    }

    pub(crate) fn queues(&mut self) -> &mut Q {
        &mut self.qps.queues
    }

    /// Tells the peer, which connected its queue pairs first, that this end is connected too.
    pub(crate) fn greet(&mut self) -> Result<()> {
        self.post_copy(MessageKind::Credits, &[], true).map(drop)
    }

    pub(crate) fn is_open(&mut self) -> Result<bool> {
        self.progress().map(|()| self.is_open)
    }

    /// Whether polling the sends, or the receives, would return something without a new completion.
    pub(crate) fn has_result(&self, sends: bool) -> bool {
        self.peer_has_left || if sends { self.has_sent() } else { self.has_received() }
    }

    /// Tells the peer that this end is closing, and waits up to `limit` for all messages to arrive.
    pub(crate) fn close(&mut self, limit: Duration) -> Result<()> {
        self.poll_completions()?;
        if self.is_open && !self.peer_has_left && self.qps.has_room(0) {
            let close = self.post_copy(MessageKind::Close, &[], true)?;
            let start = Instant::now();
            while !(self.qps.is_done(close) || self.peer_has_left) && start.elapsed() < limit {
                std::thread::yield_now();
                self.poll_completions()?;
            }
        }
        Ok(())
    }

    fn post_slot(&mut self, slot: usize) -> Result<()> {
        let room = self.slots.incoming(slot, SMALL).1;
        // SAFETY: the slot outlives the queues, and is read only between its completion and this
        // repost.
        unsafe { self.qps.queues.post_recv(0, CompletionId::Slot(slot).into(), room) }
    }

    fn post_stripe_receive(&mut self, qp: usize) -> Result<()> {
        // SAFETY: the receive has no memory.
        unsafe { self.qps.queues.post_recv(qp, CompletionId::Stripe { qp }.into(), Sge::default()) }
    }

    /// Sends a copy of `bytes`. The first queue pair must have room.
    fn post_copy(&mut self, kind: MessageKind, bytes: &[u8], awaited: bool) -> Result<WorkId> {
        assert!(bytes.len() <= SMALL);
        let (slot, mut local) = self.slots.outgoing(self.messages_posted, bytes.len());
        let inline = bytes.len() <= self.qps.limits.inline;
        if inline {
            local.address = bytes.as_ptr() as u64;
        } else {
            // SAFETY: `Slots::outgoing` returns a free slot, and the assertion above bounds the
            // length.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), slot, bytes.len()) };
        }
        // SAFETY: the bytes are inline, or in a slot that outlives the queues.
        unsafe { self.post_message(kind, local, inline, awaited) }
    }

    /// # Safety
    /// As for [`Queues::post`].
    unsafe fn post_message(
        &mut self,
        kind: MessageKind,
        local: Sge,
        inline: bool,
        awaited: bool,
    ) -> Result<WorkId> {
        let imm = [kind as u8, self.small_credits.take_owed(), self.cts_credits.take_owed(), 0];
        let opcode = Opcode::Send { imm: u32::from_le_bytes(imm), inline };
        self.messages_posted += 1;
        // SAFETY: the caller guarantees what `Queues::post` requires.
        unsafe { self.qps.post(0, opcode, local, awaited) }
    }

    /// Handles completions, and posts the work that they allow.
    pub(crate) fn progress(&mut self) -> Result<()> {
        if self.poll_completions()? {
            self.silent_since = None;
            return self.advance();
        }
        self.empty_polls = self.empty_polls.wrapping_add(1);
        if !self.empty_polls.is_multiple_of(POLLS_PER_CLOCK_READ) {
            return Ok(());
        }
        let now = Instant::now();
        if now - self.events_read_at >= READ_EVENTS_EVERY {
            self.events_read_at = now;
            self.qps.queues.check_events()?;
        }
        self.probe_if_silent(now)
    }

    /// Posts all work for which there are credits and room.
    fn advance(&mut self) -> Result<()> {
        if self.peer_has_left {
            return Ok(());
        }
        self.send_cts()?;
        self.start_sends()?;
        if (self.small_credits.are_due() || self.cts_credits.are_due()) && self.qps.has_room(0) {
            self.post_copy(MessageKind::Credits, &[], false)?;
        }
        Ok(())
    }

    /// Probes a silent peer with an empty RDMA write, which the peer's adapter answers by itself.
    fn probe_if_silent(&mut self, now: Instant) -> Result<()> {
        if now - *self.silent_since.get_or_insert(now) >= PROBE_AFTER
            && self.is_open
            && !self.peer_has_left
            && self.probe.is_none_or(|probe| self.qps.is_done(probe))
            && self.qps.has_room(0)
        {
            let write = Opcode::Write { to: Sge::default(), imm: None };
            // SAFETY: an empty write has no memory.
            self.probe = Some(unsafe { self.qps.post(0, write, Sge::default(), true) }?);
        }
        Ok(())
    }

    /// Handles every completion. Returns whether there was any.
    fn poll_completions(&mut self) -> Result<bool> {
        let mut any = false;
        while let Some(completion) = self.qps.queues.poll()? {
            if completion.status != 0 {
                return Err(self.completion_error(completion));
            }
            any = true;
            self.is_open = true;
            match completion.id.into() {
                CompletionId::WorkRequest(work_id) => self.qps.complete(work_id),
                CompletionId::Slot(slot) => self.handle_message(slot, completion)?,
                CompletionId::Stripe { qp } => {
                    self.receiver.end_stripe(completion.imm)?;
                    self.post_stripe_receive(qp)?;
                }
            }
        }
        Ok(any)
    }

    /// Builds the error for a failed completion. The real cause may be queued behind flushed work,
    /// or be an asynchronous event.
    fn completion_error(&mut self, mut failed: WorkCompletion) -> Error {
        while failed.status == advice::FLUSHED
            && let Ok(Some(next)) = self.qps.queues.poll()
        {
            if next.status != 0 {
                failed = next;
            }
        }
        let error = advice::completion(failed.status, failed.vendor);
        match self.qps.queues.check_events() {
            Ok(()) => error,
            Err(cause) => Error::new(format!("{cause}. It led to {error}")),
        }
    }

    fn handle_message(
        &mut self,
        slot: usize,
        WorkCompletion { size, imm, .. }: WorkCompletion,
    ) -> Result<()> {
        let [kind, small, cts_queue, _] = imm.to_le_bytes();
        self.small_credits.add(small);
        self.cts_credits.add(cts_queue);
        let size = size as usize;
        // SAFETY: the completion shows that the adapter has written `size` bytes and no longer uses
        // the slot.
        let bytes = unsafe { std::slice::from_raw_parts(self.slots.incoming(slot, size).0, size) };
        match MessageKind::ALL.get(usize::from(kind)).ok_or_else(protocol_error)? {
            &kind @ (MessageKind::Small | MessageKind::Fragment) => {
                self.receiver.arrive_in_slot(slot, size, kind == MessageKind::Small);
                return Ok(());
            }
            MessageKind::ClearToSend => {
                self.sender.take_cts(parse(bytes)?);
                self.cts_credits.owe();
            }
            MessageKind::Written => self.receiver.arrive_written(parse::<u64>(bytes)? as usize)?,
            MessageKind::Credits => {}
            MessageKind::Close => self.peer_has_left = true,
        }
        self.post_slot(slot)
    }

    /// Fails if the peer has closed, since incomplete work will then never complete.
    fn check_peer_open(&self) -> Result<()> {
        if self.peer_has_left { Err(Error::new("the peer closed the connection")) } else { Ok(()) }
    }
}

fn parse<T: Pod>(bytes: &[u8]) -> Result<T> {
    bytemuck::try_pod_read_unaligned(bytes).map_err(|_| protocol_error())
}

fn protocol_error() -> Error {
    Error::new("the peer broke the protocol. Check that both ends run the same oxccl")
}

fn too_large(size: usize, room: usize) -> Error {
    Error::new(format!("a message of {size} bytes is larger than its receive, of {room}"))
}
