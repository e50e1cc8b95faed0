//! One library's running job. Between turns, its ranks block on a Unix socket.
//!
//! The protocol on the socket is line-based:
//!
//! - A rank connects and writes `RANK RANKS`.
//! - The controller writes `WORK COUNT CALLS`. The rank makes the calls in equal batches, each
//!   after a barrier. It answers with the number of calls in a batch, followed by the nanoseconds
//!   that each batch took.
//! - A window of `N` sends is the work `window_N`.
//! - With `unaligned_` before the work, the buffers start a few elements into a page.
//! - If `CALLS` is 0, the rank verifies one call and answers with the number of wrong elements.
//! - The rank exits when the socket closes.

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

use crate::cell::BenchCase;
use crate::isolation::loopback_bytes;
use crate::libraries::{JobConfig, JobTransport, Library};

/// The time that a job has to start, unless the limit for a turn is longer.
const START_LIMIT: Duration = Duration::from_secs(60);
/// How long a launcher has to exit by itself, and again after SIGTERM.
const EXIT_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

pub(crate) struct LibraryProcess {
    launcher: Child,
    ranks: Vec<RankProcess>,
    transport: JobTransport,
    log: PathBuf,
}

struct RankProcess {
    socket: BufReader<UnixStream>,
    pid: Pid,
    process: OwnedFd,
}

impl LibraryProcess {
    /// Starts the job, and waits for its ranks to connect to `socket`. Rank `r` is then pinned to
    /// `cpus[r]`, overriding the launcher. Without `cpus`, a rank may use all of this process's
    /// CPUs.
    pub(crate) fn start(
        library: &Library,
        config: &JobConfig,
        socket: &Path,
        cpus: Option<&[usize]>,
        limit: Duration,
    ) -> Result<Self> {
        let listener = UnixListener::bind(socket)?;
        listener.set_nonblocking(true)?;
        let log = socket.with_extension("log");
        let mut command = library.launcher(config, socket, File::create(&log)?)?;
        let launcher = command.stdin(Stdio::null()).spawn();
        let launcher =
            launcher.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let mut job = Self { launcher, ranks: Vec::new(), transport: config.transport, log };
        let deadline = Instant::now() + START_LIMIT.max(limit);
        while job.ranks.len() < config.ranks {
            job.accept_rank(&listener, config.ranks, cpus, deadline)
                .map_err(|error| job.with_log(error))?;
        }
        Ok(job)
    }

    fn accept_rank(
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
                bail!("its launcher exited ({status})");
            }
            ensure!(Instant::now() < deadline, "it did not start in time");
        };
        let pid = socket_peercred(&socket)?.pid;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        let mut rank = RankProcess { socket: BufReader::new(socket), pid, process };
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

    /// Verifies the library's result for `cell`, and that the data used TCP if TCP was requested.
    pub(crate) fn check(&mut self, cell: BenchCase, limit: Duration) -> Result<()> {
        let before = loopback_bytes()?;
        let wrong: u64 = self.request_all(cell, 0, limit)?.iter().flatten().sum();
        ensure!(wrong == 0, "{wrong} elements came out wrong");
        let bypassed =
            self.transport == JobTransport::Tcp && loopback_bytes()? - before < cell.bytes();
        ensure!(!bypassed, "its data did not go over TCP");
        Ok(())
    }

    /// Runs one turn. Returns the time per call on the slowest rank, in microseconds.
    pub(crate) fn time(&mut self, cell: BenchCase, calls: usize, limit: Duration) -> Result<f64> {
        let spent = slowest_rank_time(&self.request_all(cell, calls, limit)?, calls)?;
        Ok(spent.max(1) as f64 / 1e3 / calls as f64)
    }

    /// The processor time that all threads of each rank have used so far.
    pub(crate) fn processor_times(&self) -> Result<Vec<Duration>> {
        self.ranks.iter().map(RankProcess::processor_time).collect()
    }

    /// Ends the job, and returns its output.
    pub(crate) fn finish(mut self) -> Result<String> {
        self.close_sockets();
        ensure!(self.launcher_exits(), self.with_log(anyhow!("it did not end in time")));
        let status = self.launcher.wait()?;
        ensure!(status.success(), self.with_log(anyhow!("its launcher exited ({status})")));
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }

    fn close_sockets(&self) {
        for rank in &self.ranks {
            let _ = rank.socket.get_ref().shutdown(std::net::Shutdown::Both);
        }
    }

    fn request_all(
        &mut self,
        cell: BenchCase,
        calls: usize,
        limit: Duration,
    ) -> Result<Vec<Vec<u64>>> {
        let request = format!("{} {} {calls}\n", cell.request_name(), cell.count);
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
            // Kill the ranks, which may be spinning on cores that the other libraries need.
            self.ranks.iter().for_each(RankProcess::kill);
        }
        answers.map_err(|error| self.with_log(error))
    }

    /// Appends the first lines of the job's output to `error`.
    fn with_log(&self, error: anyhow::Error) -> anyhow::Error {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines = log.lines().filter(|line| line.contains(char::is_alphabetic));
        match lines.map(str::trim).take(4).collect::<Vec<_>>().join(" ") {
            said if said.is_empty() => error,
            said => anyhow!("{error:#}; its output was: {said}"),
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

/// The nanoseconds that `calls` calls took, counting each batch on its slowest rank. The slowest
/// rank changes as the root rotates, so one rank's total would mix send and receive times.
fn slowest_rank_time(answers: &[Vec<u64>], calls: usize) -> Result<u64> {
    let batch = answers[0][0];
    let batches = answers[0].len() - 1;
    let is_alike = answers.iter().all(|answer| answer.len() == 1 + batches);
    ensure!(
        is_alike && batch * batches as u64 == calls as u64,
        "its ranks did not answer with the time of each batch; is it a build from an older commit?"
    );
    Ok((1..=batches).filter_map(|at| answers.iter().map(|answer| answer[at]).max()).sum())
}

impl Drop for LibraryProcess {
    fn drop(&mut self) {
        self.close_sockets();
        if !self.launcher_exits() {
            let _ = kill_process(Pid::from_child(&self.launcher), Signal::TERM);
            if !self.launcher_exits() {
                let _ = self.launcher.kill();
                let _ = self.launcher.wait();
            }
        }
        self.ranks.iter().for_each(RankProcess::kill);
    }
}

impl RankProcess {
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
        let mut clock = 0;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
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
        assert_eq!(slowest_rank_time(&[vec![1, 2, 30], vec![1, 10, 3]], 2).unwrap(), 40);
        assert_eq!(slowest_rank_time(&[vec![6, 50], vec![6, 70]], 6).unwrap(), 70);
    }

    #[test]
    fn answers_must_cover_every_call_on_every_rank() {
        assert!(slowest_rank_time(&[vec![32], vec![13]], 2).is_err());
        assert!(slowest_rank_time(&[vec![1, 2, 30], vec![1, 10]], 2).is_err());
    }
}
