//! Runs one rule in worker processes, and determines the result.

use std::{
    env,
    ffi::OsString,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Sender},
    thread,
    time::{Duration, Instant},
};

use crate::{
    Finding,
    protocol::{self, WorkerMessage, WorkerTask},
    rule::Rule,
    worker::HEARTBEAT,
};

/// The time that a process may take to start or be scheduled, on top of the user's `patience`.
const SLACK: Duration = Duration::from_secs(10);

/// After a worker reports a failure, how long to wait in case its peer turns out to be the cause.
const GRACE: Duration = Duration::from_millis(250);

struct Worker {
    process: Child,
    socket: UnixStream,
    last_heard: Instant,
    has_started: bool,
    /// Whether the worker passed, or was killed at its own request.
    is_done: bool,
}

impl Worker {
    /// Starts a worker. Its messages go to `events`, tagged with its side.
    fn start(
        task: WorkerTask,
        arguments: &[OsString],
        events: Sender<(usize, WorkerMessage)>,
    ) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let messages = protocol::read(socket.try_clone()?);
        let mut command = Command::new(env::current_exe()?);
        task.assign(command.args(arguments).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()))?;
        let process = command.spawn()?;
        let worker = Self {
            process,
            socket,
            last_heard: Instant::now(),
            has_started: false,
            is_done: false,
        };
        thread::Builder::new().spawn(move || {
            messages.into_iter().try_for_each(|message| events.send((task.side, message)))
        })?;
        Ok(worker)
    }

    fn kill(&mut self) {
        // These fail only if the process has already exited.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// How the worker failed without reporting it, if it did.
    fn silent_failure(&mut self, patience: Duration) -> io::Result<Option<String>> {
        let silence = self.last_heard.elapsed();
        match self.process.try_wait()? {
            _ if self.is_done => Ok(None),
            // Its last messages may still be in transit.
            Some(_) if !self.has_started && silence < SLACK => Ok(None),
            Some(status) if self.has_started => Ok(Some(format!("the process ended ({status})"))),
            None if silence < patience + SLACK => Ok(None),
            None if self.has_started => Ok(Some("the process stopped answering".into())),
            _ => Err(io::Error::other(
                "this program, started again with the same arguments, did not reach the check",
            )),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs `rule`. Also returns the kinds of component that a worker reported for the plugin.
pub(crate) fn try_rule(
    rule: &Rule,
    arguments: &[OsString],
    patience: Duration,
) -> io::Result<(Finding, Vec<u8>)> {
    let (sender, events) = mpsc::channel();
    let start = |side| {
        Worker::start(WorkerTask { rule: rule.name.into(), side }, arguments, sender.clone())
    };
    let mut workers = (0..rule.sides).map(start).collect::<io::Result<Vec<_>>>()?;
    let mut kinds = Vec::new();
    let mut notes = Vec::new();
    let mut reported_failure = None;
    let finding = loop {
        if let Ok((side, message)) = events.recv_timeout(HEARTBEAT) {
            workers[side].last_heard = Instant::now();
            workers[side].has_started = true;
            // Ignore write errors: a peer that has exited is detected below.
            let peer = rule.sides - 1 - side;
            match message {
                WorkerMessage::Alive => {}
                WorkerMessage::Provides(provided) => kinds = provided,
                WorkerMessage::Note(note) => notes.push(note),
                WorkerMessage::ToPeer(value) => _ = protocol::write(&workers[peer].socket, &value),
                WorkerMessage::KillMe => {
                    workers[side].kill();
                    workers[side].is_done = true;
                    _ = protocol::write(&workers[peer].socket, &());
                }
                WorkerMessage::Kept => workers[side].is_done = true,
                WorkerMessage::Broken(how) => {
                    _ = reported_failure.get_or_insert((how, Instant::now()))
                }
                WorkerMessage::Blocked(how) => break Finding::Broken(how),
            }
        }
        let mut failures =
            workers.iter_mut().filter_map(|w| w.silent_failure(patience).transpose());
        if let Some(how) = failures.next() {
            break Finding::Broken(how?);
        }
        if let Some((how, _)) =
            reported_failure.take_if(|c| rule.sides == 1 || c.1.elapsed() > GRACE)
        {
            break Finding::Broken(how);
        }
        if workers.iter().all(|worker| worker.is_done) {
            break Finding::Kept(notes.join("; "));
        }
    };
    Ok((finding, kinds))
}
