//! Watches the ranks, and ends the job in stages.

use std::fmt;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getppid, kill_process, wait, waitpid};

use crate::family;
use crate::signals::{Signals, Wake, describe};

/// How long the job's processes have to say what went wrong, and to exit unasked.
const BEFORE_TERM: Duration = Duration::from_secs(1);
/// How long they have to obey SIGTERM.
const BEFORE_KILL: Duration = Duration::from_secs(3);

/// What cut a job short, or one of its ranks.
#[derive(Debug)]
pub struct Ending(Cause);

#[derive(Debug)]
enum Cause {
    Rank { rank: usize, pid: Pid, status: WaitStatus },
    Loss { rank: usize, pid: Pid, status: WaitStatus },
    Signal { signal: Signal, from_terminal: bool },
}

impl Ending {
    /// The failed rank's exit status, or 128 plus the signal that hit it or the launcher.
    pub fn status(&self) -> u8 {
        match self.0 {
            Cause::Rank { status, .. } | Cause::Loss { status, .. } => shell_status(status),
            Cause::Signal { signal, .. } => 128 + signal.as_raw() as u8,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Cause::Rank { rank, pid, status } | Cause::Loss { rank, pid, status } => match status
                .terminating_signal()
            {
                Some(signal) => {
                    write!(f, "rank {rank} (pid {pid}) was killed by {}", describe(signal))
                }
                None => write!(f, "rank {rank} (pid {pid}) exited with status {}", self.status()),
            },
            Cause::Signal { signal, .. } => write!(f, "received {}", describe(signal.as_raw())),
        }?;
        f.write_str(if let Cause::Loss { .. } = self.0 {
            "; the others go on"
        } else {
            "; ending the job"
        })
    }
}

/// A process's end as a shell reports it.
pub(crate) fn shell_status(status: WaitStatus) -> u8 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1)
        as u8
}

/// Waits until the job is over and none of its processes is left; returns its status.
pub(crate) fn supervise(
    ranks: Vec<Pid>,
    keep_going: bool,
    guard: Pid,
    signals: &Signals,
    report: impl Fn(&Ending),
) -> u8 {
    let mut job = Supervisor { running: ranks.into_iter().enumerate().collect(), guard, signals };
    let ending = job.watch(keep_going, &report).map(Ending);
    if let Some(ending) = &ending {
        report(ending);
    }
    // A signal sent to the launcher alone has told the ranks nothing that they could act on.
    let unaware = matches!(ending, Some(Ending(Cause::Signal { from_terminal: false, .. })));
    if unaware || !job.empties_within(BEFORE_TERM) {
        family::signal_all(&job.pids(), Signal::TERM);
        if !job.empties_within(BEFORE_KILL) {
            family::kill_all(&job.pids());
        }
    }
    ending.map_or(0, |ending| ending.status())
}

struct Supervisor<'a> {
    /// The ranks that have not been reaped.
    running: Vec<(usize, Pid)>,
    guard: Pid,
    signals: &'a Signals,
}

impl Supervisor<'_> {
    /// Waits until every rank has succeeded, or something else happens.
    fn watch(&mut self, keep_going: bool, report: impl Fn(&Ending)) -> Option<Cause> {
        while !self.running.is_empty() {
            if self.is_orphaned() {
                return Some(Cause::Signal { signal: Signal::KILL, from_terminal: false });
            }
            let mut first = match self.signals.wait(None) {
                Wake::Stop { signal, from_terminal } => {
                    return Some(Cause::Signal { signal, from_terminal });
                }
                Wake::Relay(signal) => {
                    self.running.iter().for_each(|&(_, pid)| _ = kill_process(pid, signal));
                    None
                }
                // Others may have failed because this one did, so it is heard first.
                Wake::Child(Some(pid)) => waitpid(Some(pid), WaitOptions::NOHANG).ok().flatten(),
                Wake::Child(None) | Wake::Nothing => None,
            };
            while let Some((pid, status)) =
                first.take().or_else(|| wait(WaitOptions::NOHANG).ok().flatten())
            {
                if let Some(rank) = self.forget(pid)
                    && status.exit_status() != Some(0)
                {
                    if !(keep_going && status.signaled()) || self.running.is_empty() {
                        return Some(Cause::Rank { rank, pid, status });
                    }
                    report(&Ending(Cause::Loss { rank, pid, status }));
                }
            }
        }
        None
    }

    /// Reaps for up to `patience`, of which an orphan has none; says whether no process is left.
    fn empties_within(&mut self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        loop {
            match wait(WaitOptions::NOHANG) {
                Err(_) => return true,
                Ok(Some((pid, _))) => _ = self.forget(pid),
                Ok(None) => match deadline.checked_duration_since(Instant::now()) {
                    Some(left) if !self.is_orphaned() => _ = self.signals.wait(Some(left)),
                    _ => return false,
                },
            }
        }
    }

    /// Notes that `pid` was reaped, and returns its rank if it had one.
    fn forget(&mut self, pid: Pid) -> Option<usize> {
        let index = self.running.iter().position(|&(_, running)| running == pid)?;
        Some(self.running.swap_remove(index).0)
    }

    fn pids(&self) -> Vec<Pid> {
        self.running.iter().map(|&(_, pid)| pid).collect()
    }

    fn is_orphaned(&self) -> bool {
        getppid() != Some(self.guard)
    }
}
