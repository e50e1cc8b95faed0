//! Records a job's collectives in one file, which rank 0 writes.
//!
//! Engines leave events in their rank's log. A thread of each rank empties it now and then,
//! and mails the events to rank 0's thread, over the control connections.

#![forbid(unsafe_code)]

mod clock;
mod file;
mod log;

use std::{
    collections::BTreeSet,
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use oxccl_bootstrap::{ControlChannel, EventHandler, Gone, Job};
use oxccl_engine::Observer;
use oxccl_os::Process;
use serde::{Deserialize, Serialize};

use self::{
    clock::{Offset, now},
    log::{Event, Log, Recorder, What},
};

pub use self::file::TraceFile;

/// The membership channel of the trace.
const CHANNEL: u64 = u64::MAX;

/// The most calls and rounds in a trace. Each rank has an equal share.
const SLICES: usize = 500_000;

/// How many events go in a letter. Even the longest then fit in a channel's 64 KiB.
const BATCH: usize = 128;

/// How often a rank empties its log.
const PERIOD: Duration = Duration::from_millis(50);

/// How long a rank that leaves the job waits for the trace's sake.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
enum Letter {
    /// Asks rank 0 for the time, at this time.
    Ping(i64),
    /// The time of a ping, and rank 0's time when it came.
    Pong(i64, i64),
    /// Events, timed by rank 0's clock.
    Events(Vec<Event>),
}

impl Letter {
    fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("letters hold only types that postcard encodes")
    }
}

/// What a rank's thread is told.
enum Note {
    Time { asked: i64, theirs: i64, answered: i64 },
    Events(u32, Vec<Event>),
    Gone(u32, Gone),
    Leave,
}

/// One rank's part in a trace. Dropping it hands in the rank's last events.
pub struct Tracer {
    log: Arc<Log>,
    notes: Sender<Note>,
    thread: Option<JoinHandle<()>>,
    process: Process,
}

impl Tracer {
    /// Starts to trace. Rank 0 has the `file`.
    pub fn start(job: &Job, file: Option<TraceFile>) -> io::Result<Self> {
        let log = Arc::new(Log::new(SLICES.div_ceil(job.ranks().len())));
        let (notes, inbox) = mpsc::channel();
        let channel = job.open(CHANNEL, Arc::new(Desk(notes.clone())));
        let (job, emptied) = (job.clone(), log.clone());
        let work = move || match file {
            Some(file) => collect(&job, file, &emptied, &inbox, channel),
            None => report(&emptied, &inbox, &channel),
        };
        let thread = thread::Builder::new().name("oxccl-trace".into()).spawn(work)?;
        Ok(Self { log, notes, thread: Some(thread), process: Process::current() })
    }

    /// The observer of communicator `id`, which has these `ranks` of the job.
    pub fn observer(&self, id: u64, ranks: &Arc<[u32]>) -> Box<dyn Observer> {
        Box::new(Recorder::new(self.log.clone(), id, ranks.clone()))
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.process.is_current() {
            // A forked child has no such thread.
            return std::mem::forget(thread);
        }
        // Either fails only if the thread panicked, which has been reported.
        let _ = self.notes.send(Note::Leave);
        let _ = thread.map(JoinHandle::join);
    }
}

/// Takes the channel's mail, on the job's bootstrap thread.
struct Desk(Sender<Note>);

impl EventHandler for Desk {
    fn deliver(&self, event: oxccl_bootstrap::Event) -> Option<Vec<u8>> {
        use oxccl_bootstrap::Event::{Announcement, Gone, Message};
        let note = match event {
            Message { from, bytes } => match postcard::from_bytes(&bytes).ok()? {
                Letter::Ping(asked) => return Some(Letter::Pong(asked, now()).encode()),
                Letter::Pong(asked, theirs) => Note::Time { asked, theirs, answered: now() },
                Letter::Events(events) => Note::Events(from, events),
            },
            Gone { rank, why } => Note::Gone(rank, why),
            Announcement { .. } => return None,
        };
        self.0.send(note).ok().and(None)
    }
}

/// The work of every rank but 0. It sends no events until rank 0 has told it the time, which also
/// shows that rank 0 has opened the channel.
fn report(log: &Log, notes: &Receiver<Note>, channel: &ControlChannel) {
    let ping = || channel.send(0, Letter::Ping(now()).encode());
    let (mut offset, mut due, mut last_moment) = (Offset::default(), Instant::now(), None);
    while last_moment.is_none_or(|moment| !offset.is_known() && Instant::now() < moment) {
        match notes.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Note::Time { asked, theirs, answered }) => {
                offset.learn(asked, theirs, answered);
                if !offset.is_known() {
                    ping();
                }
            }
            Ok(Note::Leave) => last_moment = Some(Instant::now() + GRACE),
            Ok(Note::Events(..) | Note::Gone(..)) => {}
            Err(_) => {
                let events = if offset.is_known() { log.take() } else { Vec::new() };
                if !offset.is_known() || !events.is_empty() {
                    ping();
                }
                mail(channel, events, &offset);
                due = Instant::now() + PERIOD;
            }
        }
    }
    if offset.is_known() {
        mail(channel, log.take(), &offset);
    }
}

fn mail(channel: &ControlChannel, events: Vec<Event>, offset: &Offset) {
    let mut events = events.into_iter().map(|event| Event { at: offset.apply(event.at), ..event });
    while events.len() > 0 {
        channel.send(0, Letter::Events(events.by_ref().take(BATCH).collect()).encode());
    }
}

/// The work of rank 0, which keeps its channel open until the others have left.
fn collect(
    job: &Job,
    mut file: TraceFile,
    log: &Log,
    notes: &Receiver<Note>,
    _open: ControlChannel,
) {
    file.name_ranks(job.ranks().iter().map(|member| member.host_name.as_str()));
    let mut present: BTreeSet<u32> = (1..job.ranks().len() as u32).collect();
    let (mut due, mut last_moment) = (Instant::now(), None);
    while last_moment.is_none_or(|moment| !present.is_empty() && Instant::now() < moment) {
        match notes.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Note::Events(rank, events)) => {
                file.append(rank, events);
                // A rank that is still handing in a backlog is worth waiting for.
                last_moment = last_moment.map(|_| Instant::now() + GRACE);
            }
            Ok(Note::Gone(rank, why)) => {
                present.remove(&rank);
                if let Gone::Died(how) = why {
                    let what = What::Died(how);
                    file.append(rank, vec![Event { at: now(), communicator: 0, lane: 0, what }]);
                }
            }
            Ok(Note::Leave) => last_moment = Some(Instant::now() + GRACE),
            Ok(Note::Time { .. }) | Err(_) => {}
        }
        if Instant::now() >= due {
            file.append(0, log.take());
            due = Instant::now() + PERIOD;
        }
    }
    file.append(0, log.take());
}
