//! Watches the ranks, and ends the job in stages.

use std::fmt;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getppid, kill_process, wait, waitpid};

use crate::descendants;
use crate::signals::{SignalEvent, Signals, describe};

/// How long the job's processes get to report the error and exit by themselves.
const BEFORE_TERM: Duration = Duration::from_secs(1);
/// How long they get to exit after SIGTERM.
const BEFORE_KILL: Duration = Duration::from_secs(3);

/// Why a job, or one of its ranks, ended early.
#[derive(Debug)]
pub struct JobEnd(EndCause);

#[derive(Debug)]
enum EndCause {
    Rank { rank: usize, pid: Pid, status: WaitStatus },
    RankLost { rank: usize, pid: Pid, status: WaitStatus },
    Signal { signal: Signal, from_terminal: bool },
}

impl JobEnd {
    /// The failed rank's exit status, or 128 plus the signal that hit the rank or the launcher.
    pub fn status(&self) -> u8 {
        match self.0 {
            EndCause::Rank { status, .. } | EndCause::RankLost { status, .. } => {
                shell_status(status)
            }
            EndCause::Signal { signal, .. } => 128 + signal.as_raw() as u8,
        }
    }
}

impl fmt::Display for JobEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            EndCause::Rank { rank, pid, status } | EndCause::RankLost { rank, pid, status } => {
                match status.terminating_signal() {
                    Some(signal) => {
                        write!(f, "rank {rank} (pid {pid}) was killed by {}", describe(signal))
                    }
                    None => {
                        write!(f, "rank {rank} (pid {pid}) exited with status {}", self.status())
                    }
                }
            }
            EndCause::Signal { signal, .. } => write!(f, "received {}", describe(signal.as_raw())),
        }?;
        f.write_str(if let EndCause::RankLost { .. } = self.0 {
            "; the others go on"
        } else {
            "; ending the job"
        })
    }
}

/// Converts a wait status to an exit status, as a shell does.
pub(crate) fn shell_status(status: WaitStatus) -> u8 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1)
        as u8
}

/// Waits until the job has ended and none of its processes is left. Returns its exit status.
pub(crate) fn supervise(
    ranks: Vec<Pid>,
    keep_going: bool,
    guard: Pid,
    signals: &Signals,
    report: impl Fn(&JobEnd),
) -> u8 {
    let mut job = Supervisor { running: ranks.into_iter().enumerate().collect(), guard, signals };
    let job_end = job.watch(keep_going, &report).map(JobEnd);
    if let Some(job_end) = &job_end {
        report(job_end);
    }
    // If only the launcher was signalled, the ranks have no reason to exit, so skip their grace
    // period.
    let ranks_not_signalled =
        matches!(job_end, Some(JobEnd(EndCause::Signal { from_terminal: false, .. })));
    if ranks_not_signalled || !job.wait_until_empty(BEFORE_TERM) {
        descendants::signal_all(&job.pids(), Signal::TERM);
        if !job.wait_until_empty(BEFORE_KILL) {
            descendants::kill_all(&job.pids());
        }
    }
    job_end.map_or(0, |job_end| job_end.status())
}

struct Supervisor<'a> {
    /// The ranks that have not been reaped.
    running: Vec<(usize, Pid)>,
    guard: Pid,
    signals: &'a Signals,
}

impl Supervisor<'_> {
    /// Waits until every rank has succeeded, or until something ends the job early.
    fn watch(&mut self, keep_going: bool, report: impl Fn(&JobEnd)) -> Option<EndCause> {
        while !self.running.is_empty() {
            if self.is_orphaned() {
                return Some(EndCause::Signal { signal: Signal::KILL, from_terminal: false });
            }
            let mut first = match self.signals.wait(None) {
                SignalEvent::Stop { signal, from_terminal } => {
                    return Some(EndCause::Signal { signal, from_terminal });
                }
                SignalEvent::Relay(signal) => {
                    self.running.iter().for_each(|&(_, pid)| _ = kill_process(pid, signal));
                    None
                }
                // Reap this child first, because its failure may have caused the others.
                SignalEvent::Child(Some(pid)) => {
                    waitpid(Some(pid), WaitOptions::NOHANG).ok().flatten()
                }
                SignalEvent::Child(None) | SignalEvent::Timeout => None,
            };
            while let Some((pid, status)) =
                first.take().or_else(|| wait(WaitOptions::NOHANG).ok().flatten())
            {
                if let Some(rank) = self.mark_reaped(pid)
                    && status.exit_status() != Some(0)
                {
                    if !(keep_going && status.signaled()) || self.running.is_empty() {
                        return Some(EndCause::Rank { rank, pid, status });
                    }
                    report(&JobEnd(EndCause::RankLost { rank, pid, status }));
                }
            }
        }
        None
    }

    /// Reaps for up to `limit`, or not at all if the guard has died. Returns whether no process is
    /// left.
    fn wait_until_empty(&mut self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        loop {
            match wait(WaitOptions::NOHANG) {
                Err(_) => return true,
                Ok(Some((pid, _))) => _ = self.mark_reaped(pid),
                Ok(None) => match deadline.checked_duration_since(Instant::now()) {
                    Some(left) if !self.is_orphaned() => _ = self.signals.wait(Some(left)),
                    _ => return false,
                },
            }
        }
    }

    /// Records that `pid` was reaped, and returns its rank if it was a rank.
    fn mark_reaped(&mut self, pid: Pid) -> Option<usize> {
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
