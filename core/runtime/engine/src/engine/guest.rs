//! Calls that something other than the engine runs, as a device does.
//!
//! The engine carries such a guest's messages to peers that it cannot reach itself, in the frames
//! of an ordinary rank, and keeps its deadlines as it keeps its own.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use oxccl_link::{
    Completion, DeviceRange, LinkClass, LinkError, Outgoing, RawBuf, SendPattern, Transports,
};
use oxccl_select::Description;

use super::{Engine, Ticket};
use crate::{
    ErrorKind, Failure, Transfer,
    program::{StepKey, step_label},
    watch::{Stall, Wait},
};

/// How often a guest is asked what it waits for.
const LOOK_EVERY: Duration = Duration::from_millis(5);

/// Runs a rank's calls. No method waits.
pub trait Guest: Send {
    /// Moves its messages along.
    fn poll(&mut self, ports: &mut Ports<'_>);

    /// What holds it up, if any peer does.
    fn waiting(&mut self, ports: &mut Ports<'_>) -> Option<Stalled>;

    /// Whether it needs polling.
    fn is_busy(&self) -> bool;

    /// Gives up its calls, now that the engine has failed and its links are closed. It is then
    /// dropped.
    fn stop(&mut self, failure: &Failure);
}

/// A peer that a guest waits for.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    /// Its rank.
    pub peer: usize,
    /// Whether the wait is in a collective, or in a send or a receive.
    pub lane: LinkClass,
    /// Whether it is for a message, and not for room.
    pub receives: bool,
}

/// What a guest waits for.
#[derive(Debug)]
pub struct Stalled {
    /// Changes whenever the guest makes progress.
    pub moves: u64,
    /// Its latest collective, with the number of that.
    pub call: Option<(u64, Description)>,
    /// One or more peers.
    pub peers: Vec<Awaited>,
}

/// One round of a step's messages.
#[derive(Debug)]
pub struct Parcel {
    /// The other rank.
    pub peer: usize,
    /// Whether it leaves this rank.
    pub sends: bool,
    /// The collective, with its number.
    pub call: (u64, Description),
    /// The bytes of the step in all rounds.
    pub step_bytes: usize,
    /// The step's position among those of the plan that have this peer and direction.
    pub position: usize,
    /// Frames hold a whole number of these.
    pub granule: usize,
    /// The bytes that a link has not yet taken or given.
    pub bytes: RawBuf,
    /// How far it has got, which starts as the default.
    pub progress: Passage,
}

/// How far a [`Parcel`] has got.
#[derive(Debug, Default)]
pub struct Passage {
    is_carried: bool,
    due: Completion,
}

pub(super) struct Lodger {
    guest: Box<dyn Guest>,
    stall: Stall,
    next_look: Option<Instant>,
}

/// What a guest may do with its engine. Whatever goes wrong, the engine deals with it, and nothing
/// moves after that.
pub struct Ports<'a>(&'a mut Engine);

impl Ports<'_> {
    /// Notes that the collective with this number has begun, for peers that ask. It counts as over
    /// except while the guest waits in it.
    pub fn record(&mut self, sequence: u64, call: &Description) {
        let history = &self.0.mailbox.diary.history;
        self.0.collectives.recorder.record_seen(history, sequence, call);
        history.finish(sequence);
    }

    /// Notes that there is likely to be more to do soon.
    pub fn note_progress(&mut self) {
        self.0.context.links.resources.progress_count += 1;
    }

    /// Lets parcels and transfers of more than [`BUFFERED_BYTES`](oxccl_abi::BUFFERED_BYTES) lie in
    /// a device's memory.
    ///
    /// # Safety
    /// The memory and its dma-buf must last until the guest is stopped.
    pub unsafe fn add_device_range(&mut self, range: DeviceRange) {
        // SAFETY: the caller's promise; the links are closed before that.
        unsafe { self.0.context.links.resources.devices.add(range) };
    }

    /// Moves a parcel along, and says whether the next one with that peer, in that direction, may
    /// follow.
    ///
    /// # Safety
    /// Its bytes must be valid, and otherwise unused, until it has arrived or the guest is stopped.
    pub unsafe fn carry(&mut self, parcel: &mut Parcel) -> bool {
        while !parcel.progress.is_carried && self.0.is_sound() {
            // SAFETY: the caller's promise.
            match unsafe { self.carry_frame(parcel) } {
                Ok(Some(moved)) => {
                    parcel.bytes = parcel.bytes.skip(moved);
                    parcel.progress.is_carried = parcel.bytes.size() == 0;
                }
                Ok(None) => break,
                Err(fault) => self.0.fault(parcel.peer, fault),
            }
        }
        parcel.progress.is_carried
    }

    /// # Safety
    /// As for [`Self::carry`].
    unsafe fn carry_frame(&mut self, parcel: &mut Parcel) -> Result<Option<usize>, LinkError> {
        let Parcel { peer, call: (sequence, call), step_bytes, granule, bytes, .. } = *parcel;
        let key = StepKey::new(parcel.position, step_bytes);
        let label = step_label(sequence, key.signature(call.signature()));

        let index = self.0.context.links.get_or_add(peer, LinkClass::Collective);
        let (link, commons) = self.0.context.links.get(index);
        if parcel.sends {
            let outgoing = Outgoing {
                granule,
                message_size: step_bytes,
                is_result: true,
                ..Outgoing::new(label, bytes, SendPattern::Exchange)
            };
            // SAFETY: the caller's promise, and arriving waits for `due`.
            return unsafe { link.send(commons, &outgoing, &mut parcel.progress.due) };
        }
        match link.peek(commons)? {
            None => Ok(None),
            Some(head) if head.match_info != label => {
                self.0.query_call(peer, (sequence, call), Some((head.match_info, key)));
                Ok(None)
            }
            Some(head) if head.len > bytes.size() => {
                Err(LinkError::new("their plans cut a message differently"))
            }
            // SAFETY: the caller's promise.
            Some(_) => unsafe { link.read(commons, bytes) },
        }
    }

    /// Whether the links are done with a parcel's memory.
    pub fn has_arrived(&mut self, parcel: &Parcel) -> bool {
        let index = self.0.context.links.get_or_add(parcel.peer, LinkClass::Collective);
        let (link, commons) = self.0.context.links.get(index);
        parcel.progress.is_carried && link.is_complete(commons, parcel.progress.due)
    }

    /// Queues a send, or a receive of the peer's next message.
    ///
    /// # Safety
    /// As for [`Self::carry`], until it is over.
    pub unsafe fn transfer(&mut self, transfer: &Transfer) -> Ticket {
        self.note_progress();
        // SAFETY: the caller's promise.
        unsafe { self.0.transfer(transfer) }
    }

    /// Whether a transfer has ended well, which it says once only.
    pub fn is_over(&mut self, ticket: Ticket) -> bool {
        self.0.piece_is_over(ticket)
    }

    /// Fails the communicator, because a message that came `from` a peer by the guest's own means
    /// was not the one that was due in `call`, its latest collective, or in a receive.
    pub fn report_foreign(&mut self, from: Awaited, call: Option<(u64, Description)>) {
        let (engine, peer) = (&mut *self.0, from.peer);
        match call.filter(|_| from.lane == LinkClass::Collective) {
            _ if !engine.is_sound() => {}
            Some((sequence, call)) => engine.query_call(peer, (sequence, call), None),
            None => {
                let [me, other] =
                    [engine.context.comm.rank, peer].map(|rank| engine.context.oob.name(rank));
                let text = format!(
                    "the next message from {other} differs in tag, type or length from what {me} \
                     expects. On a device, sends and receives match in order"
                );
                engine.fail(Failure { kind: ErrorKind::Mismatch, rank: peer, text });
            }
        }
    }
}

impl Engine {
    /// Has `guest` make all of this rank's calls, over links that are made of `parts`. No rank may
    /// have made a call yet.
    pub fn take_in(&mut self, guest: Box<dyn Guest>, parts: Arc<Transports>) {
        self.context.replace_transports(parts);
        self.tagged.in_order = vec![true; self.context.comm.hosts.len()];
        self.lodger = Some(Box::new(Lodger { guest, stall: Stall::default(), next_look: None }));
        self.stop_guest();
    }

    pub(super) fn guest_has_work(&self) -> bool {
        self.lodger.as_ref().is_some_and(|it| it.guest.is_busy())
    }

    /// Stops the guest, if the engine has failed.
    pub(super) fn stop_guest(&mut self) {
        if let Some(failure) = &self.failure
            && let Some(mut lodger) = self.lodger.take()
        {
            lodger.guest.stop(failure);
        }
    }

    /// Runs `visit` unless the engine is in doubt or has failed.
    fn with_guest<T>(&mut self, visit: impl FnOnce(&mut Lodger, &mut Self) -> T) -> Option<T> {
        let mut lodger = self.lodger.take()?;
        let answer = self.is_sound().then(|| visit(&mut lodger, self));
        self.lodger = Some(lodger);
        self.stop_guest();
        answer
    }

    #[inline(never)]
    pub(super) fn poll_guest(&mut self) {
        self.with_guest(|lodger, engine| {
            engine.context.links.replenish_pool();
            lodger.guest.poll(&mut Ports(engine));
        });
    }

    pub(super) fn judge_guest(&mut self, now: Instant) -> Result<(), Failure> {
        self.with_guest(|lodger, engine| engine.judge_lodger(lodger, now)).unwrap_or(Ok(()))
    }

    fn judge_lodger(&mut self, lodger: &mut Lodger, now: Instant) -> Result<(), Failure> {
        if lodger.next_look.is_some_and(|look| now < look) {
            return Ok(());
        }
        lodger.next_look = Some(now + LOOK_EVERY);
        let waiting = lodger.guest.waiting(&mut Ports(self));
        let (stall, diary) = (&mut lodger.stall, &self.mailbox.diary);
        let Some(Stalled { moves, call, peers }) = waiting else {
            *stall = Stall::default();
            self.watch.end_wait(None, diary);
            diary.history.finish(diary.history.latest());
            return Ok(());
        };
        let call = call.filter(|_| peers.iter().any(|peer| peer.lane == LinkClass::Collective));
        call.inspect(|call| diary.history.finish(call.0 - 1));
        if !self.watch.is_due((None, stall, moves), self.context.comm.timeout, diary, now) {
            return Ok(());
        }
        let what = call.map_or("a send or receive".into(), |call| call.1.numbered(call.0));
        // A link that nothing is sent over costs little, and stands for the peer.
        let link = |&Awaited { peer, lane, receives }| {
            (self.context.links.get_or_add(peer, lane), receives)
        };
        let (links, sequence) = (peers.iter().map(link).collect(), call.map(|call| call.0));
        let wait = Wait { waiter: None, stall, is_awaited: true, what, sequence, links };
        self.watch.judge(wait, &mut self.context, diary, now)
    }
}
