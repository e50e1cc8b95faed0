//! One library's running job, whose ranks block on a socket between their turns.
//!
//! A rank connects and writes the line `RANK RANKS`. It answers each line `WORK COUNT CALLS`
//! with a line of numbers. It makes the calls in equal batches, each after a barrier, and answers
//! with the calls in a batch, then the nanoseconds that it spent in each. If `CALLS` is 0, it answers
//! with the wrong elements that a check found. It exits when the socket closes.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::cell::Cell;
use crate::isolation::loopback_bytes;
use crate::libraries::{Library, Setting, Transport};

/// A job has this long to start, or as long as for a turn if that is more.
const START_LIMIT: Duration = Duration::from_secs(60);
/// How long a launcher has to exit at each stage: unasked, then on SIGTERM.
const EXIT_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

pub(crate) struct Job {
    launcher: Child,
    ranks: Vec<Rank>,
    transport: Transport,
    log: PathBuf,
}

struct Rank {
    socket: BufReader<UnixStream>,
    pid: Pid,
    process: OwnedFd,
}

impl Job {
    /// Starts the job, and waits for its ranks at `socket`. Whatever its launcher did, rank `r` then
    /// runs on `cpus[r]`, or with no `cpus` on all that this process may use.
    pub(crate) fn start(
        library: &Library,
        setting: &Setting,
        socket: &Path,
        cpus: Option<&[usize]>,
        limit: Duration,
    ) -> Result<Self> {
        let listener = UnixListener::bind(socket)?;
        listener.set_nonblocking(true)?;
        let log = socket.with_extension("log");
        let mut command = library.launcher(setting, socket, File::create(&log)?)?;
        let launcher = command.stdin(Stdio::null()).spawn();
        let launcher =
            launcher.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let mut job = Self { launcher, ranks: Vec::new(), transport: setting.transport, log };
        let deadline = Instant::now() + START_LIMIT.max(limit);
        while job.ranks.len() < setting.ranks {
            job.admit(&listener, setting.ranks, cpus, deadline)
                .map_err(|error| job.explain(error))?;
        }
        Ok(job)
    }

    fn admit(
        &mut self,
        listener: &UnixListener,
        size: usize,
        cpus: Option<&[usize]>,
        deadline: Instant,
    ) -> Result<()> {
        let socket = loop {
            match listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(POLL),
                accepted => break accepted?.0,
            }
            if let Some(status) = self.launcher.try_wait()? {
                bail!("its launcher ended ({status})");
            }
            ensure!(Instant::now() < deadline, "it did not start in time");
        };
        let pid = socket_peercred(&socket)?.pid;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        let mut rank = Rank { socket: BufReader::new(socket), pid, process };
        let greeting = rank.read_line(deadline)?;
        let number =
            greeting.strip_suffix(&format!(" {size}")).and_then(|it| it.parse::<usize>().ok());
        let number = number.filter(|&number| number < size);
        let number = number.with_context(|| format!("its ranks did not form a job of {size}"))?;
        let mut set = sched_getaffinity(None)?;
        if let Some(cpus) = cpus {
            set = CpuSet::new();
            set.set(cpus[number]);
        }
        sched_setaffinity(Some(pid), &set).context("cannot pin a rank")?;
        self.ranks.push(rank);
        Ok(())
    }

    /// Fails unless the library gets the cell's result right, and by TCP if that was asked for.
    pub(crate) fn check(&mut self, cell: Cell, limit: Duration) -> Result<()> {
        let before = loopback_bytes()?;
        let wrong: u64 = self.ask(cell, 0, limit)?.iter().flatten().sum();
        ensure!(wrong == 0, "{wrong} elements came out wrong");
        let bypassed =
            self.transport == Transport::Tcp && loopback_bytes()? - before < cell.bytes();
        ensure!(!bypassed, "its data did not go over TCP");
        Ok(())
    }

    /// Gives the job a turn; returns the microseconds that a call took on the slowest rank.
    pub(crate) fn time(&mut self, cell: Cell, calls: usize, limit: Duration) -> Result<f64> {
        let spent = on_the_slowest(&self.ask(cell, calls, limit)?, calls)?;
        Ok(spent.max(1) as f64 / 1e3 / calls as f64)
    }

    /// The processor time that all threads of each rank have used so far.
    pub(crate) fn processor_times(&self) -> Result<Vec<Duration>> {
        self.ranks.iter().map(Rank::processor_time).collect()
    }

    fn ask(&mut self, cell: Cell, calls: usize, limit: Duration) -> Result<Vec<Vec<u64>>> {
        let request = format!("{} {} {calls}\n", cell.work, cell.count);
        let deadline = Instant::now() + limit;
        let mut exchange = || {
            for rank in &self.ranks {
                rank.socket.get_ref().write_all(request.as_bytes()).context("a rank has ended")?;
            }
            let numbers = |line: String| line.split(' ').map(|word| Ok(word.parse()?)).collect();
            self.ranks.iter_mut().map(|rank| rank.read_line(deadline).and_then(numbers)).collect()
        };
        let answers: Result<_> = exchange();
        if answers.is_err() {
            // They may be spinning, on cores that the other libraries need.
            self.ranks.iter().for_each(Rank::kill);
        }
        answers.map_err(|error| self.explain(error))
    }

    /// Adds the start of what the job printed.
    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines = log.lines().filter(|line| line.contains(char::is_alphabetic));
        match lines.map(str::trim).take(4).collect::<Vec<_>>().join(" ") {
            said if said.is_empty() => error,
            said => anyhow!("{error:#}; it said: {said}"),
        }
    }

    fn launcher_exits(&mut self) -> bool {
        let deadline = Instant::now() + EXIT_LIMIT;
        while matches!(self.launcher.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                return false;
            }
            thread::sleep(POLL);
        }
        true
    }
}

/// The nanoseconds that `calls` calls took, each batch on its slowest rank. As the root rotates,
/// so does that rank: any one rank's sum would mix a sender's times with a receiver's.
fn on_the_slowest(answers: &[Vec<u64>], calls: usize) -> Result<u64> {
    let (batch, batches) = (answers[0][0], answers[0].len() - 1);
    let is_alike = answers.iter().all(|answer| answer.len() == 1 + batches);
    ensure!(
        is_alike && batch * batches as u64 == calls as u64,
        "its ranks did not answer with the time of each batch; is it a build from an older commit?"
    );
    Ok((1..=batches).filter_map(|at| answers.iter().map(|answer| answer[at]).max()).sum())
}

impl Drop for Job {
    fn drop(&mut self) {
        for rank in &self.ranks {
            let _ = rank.socket.get_ref().shutdown(std::net::Shutdown::Both);
        }
        if !self.launcher_exits() {
            let _ = kill_process(Pid::from_child(&self.launcher), Signal::TERM);
            if !self.launcher_exits() {
                let _ = self.launcher.kill();
                let _ = self.launcher.wait();
            }
        }
        self.ranks.iter().for_each(Rank::kill);
    }
}

impl Rank {
    fn read_line(&mut self, deadline: Instant) -> Result<String> {
        let left = deadline.saturating_duration_since(Instant::now()).max(POLL);
        self.socket.get_ref().set_read_timeout(Some(left))?;
        let mut line = String::new();
        match self.socket.read_line(&mut line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!("it did not finish its turn in time")
            }
            Ok(0) | Err(_) => bail!("a rank has ended"),
            Ok(_) => Ok(line.trim_end().to_owned()),
        }
    }

    fn processor_time(&self) -> Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only to the local that it is given.
        let is_read = unsafe {
            libc::clock_getcpuclockid(self.pid.as_raw_pid(), &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(is_read, "a rank has ended");
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    fn kill(&self) {
        // It may have exited already.
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_batch_counts_on_its_own_slowest_rank() {
        // The root, which rotates, returns early.
        assert_eq!(on_the_slowest(&[vec![1, 2, 30], vec![1, 10, 3]], 2).unwrap(), 40);
        assert_eq!(on_the_slowest(&[vec![6, 50], vec![6, 70]], 6).unwrap(), 70);
    }

    #[test]
    fn answers_must_cover_every_call_on_every_rank() {
        assert!(on_the_slowest(&[vec![32], vec![13]], 2).is_err());
        assert!(on_the_slowest(&[vec![1, 2, 30], vec![1, 10]], 2).is_err());
    }
}
