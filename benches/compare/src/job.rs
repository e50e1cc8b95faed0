//! One library's running job, whose ranks block on a socket between their turns.
//!
//! A rank connects and writes the line `RANK RANKS`. It answers each line `COLLECTIVE COUNT CALLS`
//! with one number: the nanoseconds that it spent in that many calls, or, if `CALLS` is 0, the wrong
//! elements that a check found. It exits when the socket closes.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::libraries::{Library, Setting};
use crate::options::Cell;

const START_LIMIT: Duration = Duration::from_secs(60);
/// How long a launcher has to exit at each stage: unasked, then on SIGTERM.
const EXIT_LIMIT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);

pub(crate) struct Job {
    launcher: Child,
    ranks: Vec<Rank>,
    log: PathBuf,
}

struct Rank {
    socket: BufReader<UnixStream>,
    process: OwnedFd,
}

impl Job {
    /// Starts the job, and waits for its ranks. Whatever its launcher did, rank `r` of every library
    /// then runs on `cpus[r]`.
    pub(crate) fn start(
        library: &Library,
        setting: &Setting,
        cpus: Option<&[usize]>,
    ) -> Result<Self> {
        let socket = setting.scratch.join(library.name().replace(|c: char| !c.is_alphabetic(), ""));
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let log = socket.with_extension("log");
        let mut command = library.launcher(setting, &socket, File::create(&log)?)?;
        let launcher = command.stdin(Stdio::null()).spawn();
        let launcher =
            launcher.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let mut job = Self { launcher, ranks: Vec::new(), log };
        let deadline = Instant::now() + START_LIMIT;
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
        let mut rank = Rank { socket: BufReader::new(socket), process };
        let greeting = rank.read_line(deadline)?;
        let number =
            greeting.strip_suffix(&format!(" {size}")).and_then(|it| it.parse::<usize>().ok());
        let number = number.filter(|&number| number < size);
        let number = number.with_context(|| format!("its ranks did not form a job of {size}"))?;
        if let Some(cpus) = cpus {
            let mut set = CpuSet::new();
            set.set(cpus[number]);
            sched_setaffinity(Some(pid), &set).context("cannot pin a rank")?;
        }
        self.ranks.push(rank);
        Ok(())
    }

    /// Fails unless the library gets the cell's result right.
    pub(crate) fn check(&mut self, cell: Cell, limit: Duration) -> Result<()> {
        let wrong: u64 = self.ask(cell, 0, limit)?.into_iter().sum();
        ensure!(wrong == 0, "{wrong} elements came out wrong");
        Ok(())
    }

    /// Gives the job a turn; returns the microseconds that a call took on the slowest rank.
    pub(crate) fn time(&mut self, cell: Cell, calls: usize, limit: Duration) -> Result<f64> {
        let slowest = self.ask(cell, calls, limit)?.into_iter().fold(1, u64::max);
        Ok(slowest as f64 / 1e3 / calls as f64)
    }

    fn ask(&mut self, cell: Cell, calls: usize, limit: Duration) -> Result<Vec<u64>> {
        let request = format!("{} {} {calls}\n", cell.collective, cell.count);
        let deadline = Instant::now() + limit;
        let mut exchange = || {
            for rank in &self.ranks {
                rank.socket.get_ref().write_all(request.as_bytes()).context("a rank has ended")?;
            }
            self.ranks.iter_mut().map(|rank| Ok(rank.read_line(deadline)?.parse()?)).collect()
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

    fn kill(&self) {
        // It may have exited already.
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
    }
}
