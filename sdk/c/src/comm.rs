//! The state behind an `ncclComm_t`, which may still be initialising or may have failed to.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use oxccl::JobId;
use oxccl_os::lock;

use crate::{
    backends::{self, Backends},
    config::CommOptions,
    operators::Operators,
    registered::RegisteredBuffer,
    result::{ApiError, Result, ResultCode},
    task::TaskStatus,
};

/// A communicator's registrations, by handle.
type Registrations = BTreeMap<usize, RegisteredBuffer>;

pub(crate) struct Comm {
    pub(crate) options: CommOptions,
    pub(crate) operators: Mutex<Operators>,
    /// Declared before `backends`, so that it is dropped first.
    pub(crate) registrations: Mutex<Registrations>,
    backends: OnceLock<Result<Backends>>,
    pub(crate) tasks: Arc<TaskStatus>,
    /// The id from `ncclCommGetUniqueId`, until `ncclCommGrow` uses it.
    pub(crate) grow_id: Mutex<Option<JobId>>,
    pub(crate) suspended: AtomicBool,
    /// Set by finalize and by revoke, after which no call is accepted.
    pub(crate) finalized: AtomicBool,
    revoked: AtomicBool,
    aborted: AtomicBool,
}

impl Comm {
    pub(crate) fn initializing(options: CommOptions) -> Self {
        Self {
            options,
            operators: Mutex::default(),
            registrations: Mutex::default(),
            backends: OnceLock::new(),
            tasks: Arc::default(),
            grow_id: Mutex::default(),
            suspended: AtomicBool::new(false),
            finalized: AtomicBool::new(false),
            revoked: AtomicBool::new(false),
            aborted: AtomicBool::new(false),
        }
    }

    /// Stores the result of initialisation.
    pub(crate) fn finish_init(&self, backends: Result<Backends>) {
        self.backends.get_or_init(|| backends);
        // A concurrent abort either sees the result that was just stored, or its flag is seen here.
        if self.aborted.swap(false, SeqCst) {
            self.abort();
        }
    }

    pub(crate) fn abort(&self) {
        self.aborted.swap(true, SeqCst);
        self.backends.get().into_iter().flatten().for_each(Backends::abort);
    }

    /// Aborts the communicator's calls. It can still be split, shrunk, grown or destroyed.
    pub(crate) fn revoke(&self) -> Result<()> {
        let backends = self.backends()?;
        if self.finalized.swap(true, SeqCst) {
            return Err(ApiError::argument("comm was finalized or revoked already"));
        }
        self.revoked.store(true, SeqCst);
        backends.abort();
        Ok(())
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked.load(SeqCst)
    }

    /// Closes the server of an id that was never used, and tells the new ranks that wait `why`.
    pub(crate) fn cancel_grow_id(&self, why: &str) {
        let unused = lock(&self.grow_id).take();
        unused.inspect(|id| self.options.settings.0.cancel(&id.0, why));
    }

    #[inline]
    pub(crate) fn backends(&self) -> Result<&Backends> {
        self.backends.get().ok_or_else(not_ready)?.as_ref().map_err(ApiError::clone)
    }

    /// The backends, if no task is in progress.
    #[inline]
    pub(crate) fn ready(&self) -> Result<&Backends> {
        if self.tasks.is_in_progress() { Err(not_ready()) } else { self.backends() }
    }

    /// As [`Self::ready`], if the communicator is neither finalized nor revoked.
    #[inline]
    pub(crate) fn open(&self) -> Result<&Backends> {
        if self.finalized.load(SeqCst) {
            let how = if self.is_revoked() { "comm was revoked" } else { "comm was finalized" };
            return Err(ApiError::usage(how));
        }
        self.ready()
    }

    /// The backends, if a call may be made now.
    #[inline(always)]
    pub(crate) fn callable(&self) -> Result<&Backends> {
        let backends = self.open()?;
        if self.suspended.load(SeqCst) { Err(backends::suspended()) } else { Ok(backends) }
    }

    /// The backends, if a child communicator may be created now.
    pub(crate) fn as_parent(&self) -> Result<&Backends> {
        if self.is_revoked() { self.ready() } else { self.open() }
    }

    /// The value for `ncclCommGetAsyncError`: success, in progress, or the failure.
    pub(crate) fn state(&self) -> Result<ResultCode> {
        match self.tasks.poll() {
            Ok(ResultCode::IN_PROGRESS) => return Ok(ResultCode::IN_PROGRESS),
            _ if self.is_revoked() => return Ok(ResultCode::SUCCESS),
            tasks => tasks?,
        };
        self.backends()?.failure().map_or(Ok(ResultCode::SUCCESS), |error| Err(error.into()))
    }
}

fn not_ready() -> ApiError {
    ApiError::argument("comm is not ready: wait until ncclCommGetAsyncError gives ncclSuccess")
}

/// The part of destroying or aborting a communicator that waits for its streams.
///
/// Its calls may be queued behind those of another communicator that the program has not aborted
/// yet. Inside a group, the clean-up is therefore deferred to the end of the group.
pub(crate) enum Cleanup {
    AfterAbort(Arc<Comm>),
    AfterDestroy(Arc<Comm>),
}

impl Cleanup {
    /// Waits for the streams. Frees the communicator, unless a handle or another thread's call
    /// still refers to it.
    pub(crate) fn run(self) -> Result<()> {
        let (Self::AfterAbort(comm) | Self::AfterDestroy(comm)) = &self;
        let Some(gpu) = comm.backends().ok().and_then(|backends| backends.on_gpu()) else {
            return Ok(());
        };
        match (gpu.release_and_wait(), &self) {
            // This is the last chance to report that a call failed.
            (Some(error), Self::AfterDestroy(_)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}
