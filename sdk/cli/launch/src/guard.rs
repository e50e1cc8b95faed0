//! Splits the launcher in two, so that one half can clean up when the other is killed.

use std::{fs, io, process};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::family;
use crate::signals::{Signals, Wake};
use crate::supervisor::shell_status;

/// Forks. The parent stays behind as the guard and never returns; the child gets the guard's id,
/// and is woken as if by a child of its own when the guard dies.
pub(crate) fn fork(signals: &Signals) -> io::Result<Pid> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("the launching process has more than one thread"));
    }
    let guard = getpid();
    family::adopt_orphans()?;
    // SAFETY: the process has one thread, so the child inherits no lock that another thread holds.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    if let Some(supervisor) = Pid::from_raw(forked) {
        process::exit(stand_guard(supervisor, signals)?.into());
    }
    family::adopt_orphans()?;
    set_parent_process_death_signal(Some(Signal::CHILD))?;
    Ok(guard)
}

/// Passes signals on until the supervisor has gone, and returns its status.
fn stand_guard(supervisor: Pid, signals: &Signals) -> io::Result<u8> {
    loop {
        if let Wake::Stop { signal, from_terminal: false } | Wake::Relay(signal) =
            signals.wait(None)
        {
            kill_process(supervisor, signal)?;
        }
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            if status.signaled() {
                family::kill_all(&[]);
            }
            return Ok(shell_status(status));
        }
    }
}
