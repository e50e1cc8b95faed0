//! Receives signals with `sigtimedwait`, without handlers.

use std::time::Duration;
use std::{io, mem, ptr};

use rustix::process::{Pid, Signal};

/// What ended a wait.
pub(crate) enum SignalEvent {
    /// A request to end the job.
    Stop {
        signal: Signal,
        /// The terminal sent the signal, so the ranks got it too.
        from_terminal: bool,
    },
    /// A signal to forward to the ranks.
    Relay(Signal),
    /// One or more children changed state. Holds the first.
    Child(Option<Pid>),
    /// The time ran out.
    Timeout,
}

/// The signals that the launcher blocks in order to wait for them.
#[derive(Clone, Copy)]
pub(crate) struct Signals {
    awaited: libc::sigset_t,
    original_mask: libc::sigset_t,
}

impl Signals {
    pub(crate) fn block() -> io::Result<Self> {
        // SAFETY: zero is a valid value of these plain C types, every pointer is to a live local,
        // and no handler is installed.
        unsafe {
            let mut signals = Self { awaited: mem::zeroed(), original_mask: mem::zeroed() };
            libc::sigemptyset(&mut signals.awaited);
            for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD]
            {
                libc::sigaddset(&mut signals.awaited, signal);
            }
            // A blocked signal is delivered even if it is ignored, which would defeat `nohup`.
            let mut hang_up: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGHUP, ptr::null(), &mut hang_up);
            if hang_up.sa_sigaction != libc::SIG_IGN {
                libc::sigaddset(&mut signals.awaited, libc::SIGHUP);
            }
            // If `SIGCHLD` was inherited as ignored, the kernel would discard the ranks' exit
            // statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            checked(libc::sigprocmask(
                libc::SIG_BLOCK,
                &signals.awaited,
                &mut signals.original_mask,
            ))?;
            Ok(signals)
        }
    }

    /// Restores the original signal mask. Safe to call between `fork` and `exec`.
    pub(crate) fn unblock(&self) -> io::Result<()> {
        // SAFETY: `block` initialised the mask, and a null pointer for the old mask is allowed.
        checked(unsafe {
            libc::sigprocmask(libc::SIG_SETMASK, &self.original_mask, ptr::null_mut())
        })
    }

    /// Sleeps until a signal is pending, or for at most `limit`.
    pub(crate) fn wait(&self, limit: Option<Duration>) -> SignalEvent {
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos() as _,
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: zero is a valid `siginfo_t`, whose sender field can then be read whatever the
        // signal; the set is initialised and `limit` is null or points to a live local.
        let (number, code, sender) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            (libc::sigtimedwait(&self.awaited, &mut info, limit), info.si_code, info.si_pid())
        };
        match Signal::from_named_raw(number) {
            None => SignalEvent::Timeout,
            Some(Signal::USR1) => SignalEvent::Relay(Signal::USR1),
            Some(Signal::CHILD) => SignalEvent::Child(Pid::from_raw(sender)),
            Some(signal) => SignalEvent::Stop {
                signal,
                from_terminal: code == libc::SI_KERNEL && signal != Signal::HUP,
            },
        }
    }
}

/// Formats a signal, as in "signal 11 (SIGSEGV)".
pub(crate) fn describe(signal: i32) -> String {
    let name = match signal {
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGHUP => "SIGHUP",
        libc::SIGILL => "SIGILL",
        libc::SIGINT => "SIGINT",
        libc::SIGKILL => "SIGKILL",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGTERM => "SIGTERM",
        _ => return format!("signal {signal}"),
    };
    format!("signal {signal} ({name})")
}

fn checked(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
