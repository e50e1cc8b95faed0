//! A communicator as C has it: one that may still be forming, or may have failed to.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use oxccl::Registration;

use crate::{
    config::Options,
    operators::Operators,
    ranks::Ranks,
    result::{Code, Fault, Result},
};

/// A communicator's registrations, by their handles. A GPU's memory needs none, since networks see
/// only the slots that it is staged in.
type Registrations = BTreeMap<usize, Option<Registration>>;

pub(crate) struct Comm {
    pub(crate) options: Options,
    pub(crate) operators: Mutex<Operators>,
    /// Dropped before the ranks are.
    pub(crate) registrations: Mutex<Registrations>,
    ranks: OnceLock<Result<Ranks>>,
    /// Splits and shrinks of it that are under way.
    pub(crate) children_forming: AtomicUsize,
    /// Whether it takes no more calls, being finalized or revoked.
    pub(crate) finalized: AtomicBool,
    revoked: AtomicBool,
    aborted: AtomicBool,
}

impl Comm {
    pub(crate) fn forming(options: Options) -> Self {
        Self {
            options,
            operators: Mutex::default(),
            registrations: Mutex::default(),
            ranks: OnceLock::new(),
            children_forming: AtomicUsize::new(0),
            finalized: AtomicBool::new(false),
            revoked: AtomicBool::new(false),
            aborted: AtomicBool::new(false),
        }
    }

    /// Ends its forming.
    pub(crate) fn settle(&self, ranks: Result<Ranks>) {
        self.ranks.get_or_init(|| ranks);
        // An abort either finds the ranks, or is found here.
        if self.aborted.swap(false, SeqCst) {
            self.abort();
        }
    }

    pub(crate) fn abort(&self) {
        self.aborted.swap(true, SeqCst);
        self.ranks.get().into_iter().flatten().for_each(Ranks::abort);
    }

    /// Ends its calls, and leaves it to be split, shrunk or destroyed.
    pub(crate) fn revoke(&self) -> Result<()> {
        let ranks = self.ranks()?;
        if self.finalized.swap(true, SeqCst) {
            return Err(Fault::argument("comm was finalized or revoked already"));
        }
        self.revoked.store(true, SeqCst);
        ranks.abort();
        Ok(())
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked.load(SeqCst)
    }

    /// The ranks, if a communicator may be made from them now.
    pub(crate) fn as_parent(&self) -> Result<&Ranks> {
        let is_ready = self.children_forming.load(SeqCst) == 0;
        if self.is_revoked() && is_ready { self.ranks() } else { self.callable() }
    }

    #[inline]
    pub(crate) fn ranks(&self) -> Result<&Ranks> {
        self.ranks.get().ok_or_else(unready)?.as_ref().map_err(Fault::clone)
    }

    /// The ranks, if a call may be made on them now.
    #[inline]
    pub(crate) fn callable(&self) -> Result<&Ranks> {
        if self.children_forming.load(SeqCst) > 0 {
            return Err(unready());
        }
        if self.finalized.load(SeqCst) {
            let how = if self.is_revoked() { "comm was revoked" } else { "comm was finalized" };
            return Err(Fault::usage(how));
        }
        self.ranks()
    }

    /// Success, in progress, or the error that ended it.
    pub(crate) fn state(&self) -> Result<Code> {
        if self.ranks.get().is_none() || self.children_forming.load(SeqCst) > 0 {
            return Ok(Code::IN_PROGRESS);
        }
        if self.is_revoked() {
            return Ok(Code::SUCCESS);
        }
        self.ranks()?.failure().map_or(Ok(Code::SUCCESS), |error| Err(error.into()))
    }
}

fn unready() -> Fault {
    Fault::argument("comm is not ready: wait until ncclCommGetAsyncError gives ncclSuccess")
}

/// The part of ending a communicator that waits for its streams.
///
/// Its calls may be queued behind those of another communicator that the program has yet to abort,
/// so inside a group this is left to the group's end.
pub(crate) enum Cleanup {
    AfterAbort(Arc<Comm>),
    AfterDestroy(Arc<Comm>),
}

impl Cleanup {
    /// Waits, and frees the communicator unless a handle or another thread's call still has it.
    pub(crate) fn run(self) -> Result<()> {
        let (Self::AfterAbort(comm) | Self::AfterDestroy(comm)) = &self;
        let Some(gpu) = comm.ranks().ok().and_then(|ranks| ranks.on_gpu.as_ref()) else {
            return Ok(());
        };
        match (gpu.release_and_wait(), &self) {
            // This is the last chance to say that a call failed.
            (Some(error), Self::AfterDestroy(_)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}
