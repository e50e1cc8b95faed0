//! A [`Slot`] holds the oxccl communicator that serves an MPI communicator.

use std::{cell::UnsafeCell, sync::Arc};

use oxccl::{Communicator, ErrorKind, Max, Request, op};
use oxccl_engine::{CollArgs, Submission};

use crate::{
    failure::{Failure, Stop},
    progress::Progress,
};

/// A call that ends at once never polls the MPI library. So that a loop of such calls cannot stall a
/// pending send for ever, one in this many polls anyway.
const POLL_EVERY: u64 = 128;

/// An oxccl communicator, and what is needed to create it. A slot serves one MPI communicator at a
/// time, and may later serve another with the same ranks.
pub(crate) struct Slot {
    /// Each rank's rank in `MPI_COMM_WORLD`.
    pub(crate) ranks: Arc<[usize]>,
    pub(crate) rank: usize,
    /// Tells the slot from others with the same ranks. All its ranks have the same key.
    pub(crate) key: u64,
    state: UnsafeCell<SlotState>,
}

// SAFETY: only `Slot::state` reaches the cell, and its caller excludes other threads.
unsafe impl Sync for Slot {}

#[derive(Default)]
pub(crate) struct SlotState {
    /// The number of the latest call that was taken.
    pub(crate) calls: u64,
    /// Created at the first call, since many MPI communicators never make one.
    communicator: Option<Communicator>,
    /// How many communicators have been replaced after a mismatch.
    generation: u64,
    trouble: Option<Box<Trouble>>,
    /// Room for the counts of an uneven call's input and output.
    pub(crate) counts: [Vec<usize>; 2],
}

/// A failure that later calls must still report.
///
/// A program may go on after a mismatch, but an oxccl communicator fails for good, and its ranks
/// notice in different calls. So each rank creates a new communicator when it notices, and there
/// the ranks find the last call in which any of them noticed. Calls up to that number fail, and
/// later calls run on the new communicator.
struct Trouble {
    kind: ErrorKind,
    text: String,
    /// The agreement on `last_failed`, while it is under way. It runs in the background, so that a
    /// rank need not make another call for its peers to go on.
    agreement: Option<Request<[u64; 1]>>,
    last_failed: u64,
}

impl Slot {
    pub(crate) fn new(
        ranks: Arc<[usize]>,
        rank: usize,
        key: u64,
        communicator: Option<Communicator>,
    ) -> Self {
        let mut state = SlotState::default();
        state.communicator = communicator;
        Self { ranks, rank, key, state: UnsafeCell::new(state) }
    }

    /// # Safety
    /// Nothing else may use the state meanwhile. That holds during a collective, since MPI allows
    /// only one at a time on a communicator, and for whoever has taken an idle slot from the pool.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "a lock would add a tenth to the time of a small call")]
    pub(crate) unsafe fn state(&self) -> &mut SlotState {
        // SAFETY: the caller guarantees exclusive use.
        unsafe { &mut *self.state.get() }
    }
}

impl SlotState {
    /// Whether no call has failed, so that another MPI communicator may use the slot.
    pub(crate) fn is_reusable(&self) -> bool {
        self.generation == 0 && self.trouble.is_none()
    }

    pub(crate) fn has_communicator(&self) -> bool {
        self.communicator.is_some()
    }
}

impl Drop for SlotState {
    fn drop(&mut self) {
        // Dropping a request waits for it, and a peer that never noticed the mismatch never joins.
        let agreement = self.trouble.as_mut().and_then(|trouble| trouble.agreement.as_mut());
        if agreement.is_some_and(|agreement| !agreement.is_complete()) {
            self.communicator.as_ref().inspect(|communicator| communicator.abort());
        }
    }
}

/// A slot during one MPI call.
pub(crate) struct ActiveSlot<'a> {
    pub(crate) slot: &'a Slot,
    pub(crate) state: &'a mut SlotState,
    /// The parent of every slot's communicator.
    pub(crate) parent: &'a Communicator,
    pub(crate) progress: &'a Progress,
}

impl ActiveSlot<'_> {
    /// Runs the MPI call's one collective.
    ///
    /// # Safety
    /// As for [`oxccl_engine::Engine::submit_collective`], until this returns.
    #[inline(always)]
    pub(crate) unsafe fn run(&mut self, args: CollArgs) -> Result<(), Stop> {
        let progress = self.progress;
        let engine = self.begin()?.engine();
        // The wait never sleeps, since nothing would wake it when the MPI library has work.
        let mut poll = || {
            progress.poll();
            true
        };
        // SAFETY: the caller guarantees the buffers.
        let result = unsafe { engine.run(&Submission::Collective(args), &mut poll) };
        result.map_err(|error| self.failed(error.kind, error.text))
    }

    /// Fails the MPI call, in place of running its collective, on this rank and on its peers.
    #[cold]
    pub(crate) fn refuse(&mut self, failure: &Failure) -> Stop {
        let error = match self.begin() {
            Ok(communicator) => {
                let engine = &mut communicator.engine().lock().engine;
                engine.fail_own(failure.kind, &failure.text);
                engine.report_failure().expect("the engine has just failed")
            }
            Err(stop) => return stop,
        };
        self.failed(error.kind, error.text)
    }

    /// Counts a call, and returns the communicator to make it on.
    #[inline(always)]
    fn begin(&mut self) -> Result<&Communicator, Stop> {
        self.state.calls += 1;
        if self.state.calls.is_multiple_of(POLL_EVERY) {
            self.progress.poll();
        }
        if self.state.trouble.is_some() {
            self.recover()?;
        }
        let SlotState { communicator, generation, .. } = &mut *self.state;
        Ok(communicator.get_or_insert_with(|| create(self.parent, self.slot, *generation)))
    }

    /// Records that the current call has failed.
    #[cold]
    fn failed(&mut self, kind: ErrorKind, text: String) -> Stop {
        let mut agreement = None;
        if kind == ErrorKind::Mismatch {
            self.state.generation += 1;
            let communicator = create(self.parent, self.slot, self.state.generation);
            agreement = communicator.start(op::all_reduce_in_place([self.state.calls], Max)).ok();
            self.state.communicator = Some(communicator);
        }
        let trouble = Trouble { kind, text: text.clone(), agreement, last_failed: u64::MAX };
        self.state.trouble = Some(Box::new(trouble));
        Stop::Failed(Box::new(Failure { kind, text, is_repeated: false }))
    }

    /// Fails the current call too, unless every rank has noticed the failure in an earlier call.
    #[cold]
    fn recover(&mut self) -> Result<(), Stop> {
        let mut trouble = self.state.trouble.take().expect("a call has failed");
        if let Some(agreement) = trouble.agreement.take() {
            let poll = || {
                self.progress.poll();
                true
            };
            if let Ok([last_failed]) = agreement.wait_with_progress(poll) {
                trouble.last_failed = last_failed;
            }
        }
        if self.state.calls > trouble.last_failed {
            return Ok(());
        }
        let failure = Failure { kind: trouble.kind, text: trouble.text.clone(), is_repeated: true };
        self.state.trouble = Some(trouble);
        Err(Stop::Failed(Box::new(failure)))
    }
}

#[cold]
fn create(parent: &Communicator, slot: &Slot, generation: u64) -> Communicator {
    parent.keyed_subset(&slot.ranks, [slot.key, generation]).expect("a slot's ranks are in the job")
}
