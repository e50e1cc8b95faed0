//! Lets an MPI communicator go on after a mismatch.
//!
//! An oxccl communicator fails for good, and its ranks notice in different calls. So each rank
//! creates a new communicator when it notices, and the ranks agree on the last call in which any of
//! them noticed. Calls up to that number fail, and later calls run on the new communicator.

use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Max, Request, op};

use crate::{
    failure::{Failure, Stop},
    progress::Progress,
};

/// How long a call waits for the other ranks to notice. A rank that only sent notices at its next
/// call, which it may not make until this rank has gone on.
const PATIENCE: Duration = Duration::from_secs(10);

/// A failure that later calls must report too.
pub(crate) struct Recovery {
    kind: ErrorKind,
    text: String,
    agreement: Option<Agreement>,
    /// The number of the last call that must fail.
    last_failed: u64,
}

/// An all-reduce of the calls in which the ranks noticed. It runs in the background, so a rank that
/// has noticed need not make another call for its peers to go on.
struct Agreement {
    request: Option<Request<[u64; 1]>>,
    communicator: Communicator,
}

impl Drop for Agreement {
    fn drop(&mut self) {
        // Dropping a request waits for it, and a peer that never notices never takes part.
        if self.request.as_mut().is_some_and(|request| !request.is_complete()) {
            self.communicator.abort();
        }
    }
}

impl Agreement {
    fn wait(mut self, progress: &Progress) -> Option<u64> {
        let start = Instant::now();
        while !self.request.as_mut()?.completes_within(Duration::ZERO) {
            if start.elapsed() > PATIENCE {
                return None;
            }
            progress.poll();
            std::thread::yield_now();
        }
        self.request.take()?.wait().ok().map(|[last_failed]| last_failed)
    }
}

impl Recovery {
    /// Every later call fails, unless an agreement is started.
    pub(crate) fn never(kind: ErrorKind, text: String) -> Self {
        Self { kind, text, agreement: None, last_failed: u64::MAX }
    }

    /// Tells the other ranks, on a new `communicator`, that this rank noticed in `call`.
    pub(crate) fn start_agreement(&mut self, communicator: Communicator, call: u64) {
        let request = communicator.start(op::all_reduce_in_place([call], Max)).ok();
        self.agreement = Some(Agreement { request, communicator });
    }

    /// Fails unless `call` may run on the `replacement` communicator.
    #[cold]
    pub(crate) fn admit(
        &mut self,
        call: u64,
        replacement: &Communicator,
        progress: &Progress,
    ) -> Result<(), Stop> {
        if let Some(agreement) = self.agreement.take() {
            match agreement.wait(progress) {
                Some(last_failed) => self.last_failed = last_failed,
                // A peer may have finished the agreement, and be waiting for this rank.
                None => replacement.abort(),
            }
        }
        if call > self.last_failed {
            return Ok(());
        }
        let failure = Failure { kind: self.kind, text: self.text.clone(), is_repeated: true };
        Err(Stop::Failed(Box::new(failure)))
    }
}
