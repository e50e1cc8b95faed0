//! A [`Backing`] holds the oxccl communicator that serves an MPI communicator.

use std::{cell::UnsafeCell, sync::Arc};

use oxccl::{Communicator, ErrorKind};
use oxccl_engine::{CollArgs, Submission};

use crate::{
    call_log::{CallLog, Entry},
    failure::{Failure, Stop},
    progress::Progress,
    recovery::Recovery,
};

/// A call that ends at once never polls the MPI library. So that a loop of such calls cannot stall
/// a pending send for ever, one in this many polls anyway.
const POLL_EVERY: u64 = 128;

/// An oxccl communicator, and what is needed to create it. A backing serves one MPI communicator at
/// a time, and may later serve another with the same ranks.
pub(crate) struct Backing {
    /// Each rank's rank in `MPI_COMM_WORLD`.
    pub(crate) ranks: Arc<[usize]>,
    pub(crate) rank: usize,
    /// Tells the backing from others with the same ranks. All its ranks have the same key.
    pub(crate) key: u64,
    state: UnsafeCell<BackingState>,
}

// SAFETY: only `Backing::state` reaches the cell, and its caller excludes other threads.
unsafe impl Sync for Backing {}

#[derive(Default)]
pub(crate) struct BackingState {
    pub(crate) log: CallLog,
    /// Created at the first call, since many MPI communicators never make one.
    communicator: Option<Communicator>,
    /// How many communicators have been created in place of the first, and for agreements.
    generation: u64,
    /// The failure that later calls must report too, if there is one.
    recovery: Option<Box<Recovery>>,
    /// Room for the counts of an uneven call's input and output.
    pub(crate) counts: [Vec<usize>; 2],
    /// Room for [`CollArgs::shifts`].
    pub(crate) shifts: Vec<isize>,
}

impl Backing {
    pub(crate) fn new(
        ranks: Arc<[usize]>,
        rank: usize,
        key: u64,
        communicator: Option<Communicator>,
    ) -> Self {
        let state = UnsafeCell::new(BackingState { communicator, ..BackingState::default() });
        Self { ranks, rank, key, state }
    }

    /// # Safety
    /// Nothing else may use the state meanwhile. That holds during a collective, since MPI allows
    /// only one at a time on a communicator, and for whoever has taken a backing from the pool.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "a lock would slow every small call")]
    pub(crate) unsafe fn state(&self) -> &mut BackingState {
        // SAFETY: the caller guarantees exclusive use.
        unsafe { &mut *self.state.get() }
    }

    pub(crate) fn entry(&self, state: &BackingState) -> Entry {
        Entry::new(&self.ranks, self.key, self.rank, state.log)
    }
}

impl BackingState {
    pub(crate) fn has_failed(&self) -> bool {
        self.generation > 0 || self.recovery.is_some()
    }

    pub(crate) fn has_communicator(&self) -> bool {
        self.communicator.is_some()
    }
}

/// A backing during one MPI call.
pub(crate) struct ActiveBacking<'a> {
    pub(crate) backing: &'a Backing,
    pub(crate) state: &'a mut BackingState,
    /// The parent of every backing's communicator.
    pub(crate) parent: &'a Communicator,
    pub(crate) progress: &'a Progress,
}

impl ActiveBacking<'_> {
    /// Runs the MPI call's one collective.
    ///
    /// # Safety
    /// As for [`oxccl_engine::Engine::submit_collective`], until this returns.
    #[inline(always)]
    pub(crate) unsafe fn run(&mut self, args: CollArgs) -> Result<(), Stop> {
        let progress = self.progress;
        self.state.log.record(args.label.code, args.call.root);
        let engine = self.communicator()?.engine();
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
        self.state.log.record(0, 0);
        let error = match self.communicator() {
            Ok(communicator) => {
                let engine = &mut communicator.engine().lock().engine;
                engine.fail_own(failure.kind, &failure.text);
                engine.report_failure().expect("the engine has just failed")
            }
            Err(stop) => return stop,
        };
        self.failed(error.kind, error.text)
    }

    /// The communicator for the call that has just been logged.
    #[inline(always)]
    fn communicator(&mut self) -> Result<&Communicator, Stop> {
        let BackingState { log, communicator, generation, recovery, .. } = &mut *self.state;
        if log.calls.is_multiple_of(POLL_EVERY) {
            self.progress.poll();
        }
        let communicator =
            communicator.get_or_insert_with(|| create(self.parent, self.backing, *generation));
        if let Some(pending) = recovery {
            pending.admit(log.calls, communicator, self.progress)?;
            *recovery = None;
        }
        Ok(communicator)
    }

    /// Records that the current call has failed.
    #[cold]
    fn failed(&mut self, kind: ErrorKind, text: String) -> Stop {
        let mut recovery = Recovery::never(kind, text.clone());
        if kind == ErrorKind::Mismatch {
            // The agreement has a communicator of its own, or a quick rank's next mismatch could
            // fail it.
            self.state.generation += 2;
            let [for_agreement, for_calls] =
                [1, 0].map(|back| create(self.parent, self.backing, self.state.generation - back));
            recovery.start_agreement(for_agreement, self.state.log.calls);
            self.state.communicator = Some(for_calls);
        }
        self.state.recovery = Some(Box::new(recovery));
        Stop::Failed(Box::new(Failure { kind, text, is_repeated: false }))
    }
}

#[cold]
fn create(parent: &Communicator, backing: &Backing, generation: u64) -> Communicator {
    parent
        .keyed_subset(&backing.ranks, [backing.key, generation])
        .expect("its ranks are in the job")
}
