//! SIGUSR1 and SIGALRM ask for a report. SIGTERM and SIGINT end the run.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{io, thread};

use oxccl::Communicator;
use signal_hook::consts::{SIGALRM, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::{Handle, Signals};

/// What signals have requested of this rank.
#[derive(Default)]
pub(crate) struct SignalRequests {
    report: AtomicBool,
    stop: AtomicI32,
}

impl SignalRequests {
    /// Whether a report was asked for since the last call.
    pub(crate) fn take_report(&self) -> bool {
        self.report.swap(false, Ordering::SeqCst)
    }

    /// The signal that told this rank to stop.
    pub(crate) fn stop(&self) -> Option<i32> {
        Some(self.stop.load(Ordering::SeqCst)).filter(|&signal| signal != 0)
    }
}

/// Ignores report signals until the handler is installed, so that an early signal does not kill the
/// rank. Child processes inherit this.
pub fn ignore_early_requests() {
    for signal in [SIGUSR1, SIGALRM] {
        // SAFETY: `SIG_IGN` installs no handler, so no code runs in signal context.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Stops the listening thread, also during a panic.
struct CloseOnDrop(Handle);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Runs `work` while a thread listens for signals. A round on a bad link can last longer than a
/// launcher waits, so the first stop signal calls `abort_rounds` at once. A second stop signal
/// aborts `world`.
pub(crate) fn listen<T>(
    world: &Communicator,
    abort_rounds: impl Fn() + Sync,
    work: impl FnOnce(&SignalRequests) -> T,
) -> io::Result<T> {
    let mut signals = Signals::new([SIGUSR1, SIGALRM, SIGTERM, SIGINT])?;
    let requests = SignalRequests::default();
    let take = |signal| match (signal, requests.stop()) {
        (SIGUSR1 | SIGALRM, _) => requests.report.store(true, Ordering::SeqCst),
        (_, None) => {
            requests.stop.store(signal, Ordering::SeqCst);
            abort_rounds();
        }
        (_, Some(_)) => world.abort(),
    };
    thread::scope(|scope| {
        let _closer = CloseOnDrop(signals.handle());
        thread::Builder::new().spawn_scoped(scope, || signals.forever().for_each(take))?;
        Ok(work(&requests))
    })
}
