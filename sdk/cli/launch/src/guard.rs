//! Forks the launcher into a guard and a supervisor, so that each can clean up if the other is
//! killed.

use std::{fs, io, process};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::descendants;
use crate::signals::{SignalEvent, Signals};
use crate::supervisor::shell_status;

/// Forks. The parent becomes the guard and never returns. The child gets the guard's id, and
/// receives `SIGCHLD` if the guard dies.
pub(crate) fn fork(signals: &Signals) -> io::Result<Pid> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("the launching process has more than one thread"));
    }
    let guard = getpid();
    descendants::adopt_orphans()?;
    // SAFETY: the process has one thread, so the child inherits no lock that another thread holds.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    if let Some(supervisor) = Pid::from_raw(forked) {
        process::exit(run_guard(supervisor, signals)?.into());
    }
    descendants::adopt_orphans()?;
    set_parent_process_death_signal(Some(Signal::CHILD))?;
    Ok(guard)
}

/// Forwards signals until the supervisor exits, and returns its status.
fn run_guard(supervisor: Pid, signals: &Signals) -> io::Result<u8> {
    loop {
        if let SignalEvent::Stop { signal, from_terminal: false } | SignalEvent::Relay(signal) =
            signals.wait(None)
        {
            kill_process(supervisor, signal)?;
        }
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            if status.signaled() {
                descendants::kill_all(&[]);
            }
            return Ok(shell_status(status));
        }
    }
}
