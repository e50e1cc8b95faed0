//! SIGUSR1 and SIGALRM ask for a report. SIGTERM and SIGINT end the run.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{io, thread};

use oxccl::Communicator;
use signal_hook::consts::{SIGALRM, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::{Handle, Signals};

/// What has been asked of this rank.
#[derive(Default)]
pub(crate) struct Requests {
    report: AtomicBool,
    stop: AtomicI32,
}

impl Requests {
    /// Whether a report was asked for since the last call.
    pub(crate) fn take_report(&self) -> bool {
        self.report.swap(false, Ordering::SeqCst)
    }

    /// The signal that told this rank to stop.
    pub(crate) fn stop(&self) -> Option<i32> {
        Some(self.stop.load(Ordering::SeqCst)).filter(|&signal| signal != 0)
    }
}

/// Keeps a request for a report from killing a rank that has none to give yet. Processes that this
/// one starts inherit that.
pub fn ignore_early_requests() {
    for signal in [SIGUSR1, SIGALRM] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Ends the listening thread, in a panic too.
struct Closer(Handle);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Does `work` while a thread listens. A round on a bad link can outlast a launcher's patience, so
/// a signal to stop calls `abort_rounds` at once. Another aborts `world`.
pub(crate) fn listen<T>(
    world: &Communicator,
    abort_rounds: impl Fn() + Sync,
    work: impl FnOnce(&Requests) -> T,
) -> io::Result<T> {
    let mut signals = Signals::new([SIGUSR1, SIGALRM, SIGTERM, SIGINT])?;
    let requests = Requests::default();
    let take = |signal| match (signal, requests.stop()) {
        (SIGUSR1 | SIGALRM, _) => requests.report.store(true, Ordering::SeqCst),
        (_, None) => {
            requests.stop.store(signal, Ordering::SeqCst);
            abort_rounds();
        }
        (_, Some(_)) => world.abort(),
    };
    thread::scope(|scope| {
        let _closer = Closer(signals.handle());
        thread::Builder::new().spawn_scoped(scope, || signals.forever().for_each(take))?;
        Ok(work(&requests))
    })
}
