//! Records a job's collectives in one trace file (`OXCCL_TRACE_FILE`), which rank 0 writes.
//!
//! Each rank has a [`Tracer`]. Its profiler appends events to a buffer. The tracer's thread
//! periodically drains the buffer and sends the events to rank 0 over the control connections. Rank
//! 0's thread appends them to the [`TraceFile`].

#![forbid(unsafe_code)]

mod buffer;
mod clock;
mod file;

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

use abi_stable::sabi_trait::TD_Opaque;
use oxccl_abi::ProfilerBox;
use oxccl_bootstrap::{ControlChannel, EventHandler, Gone, Job};
use oxccl_os::Process;
use serde::{Deserialize, Serialize};

use self::{
    buffer::{EventBuffer, EventKind, TraceEvent, TraceProfiler},
    clock::{ClockOffset, now},
};

pub use self::file::TraceFile;

/// The id of the control channel that carries trace messages.
const CHANNEL: u64 = u64::MAX;

/// The most calls and rounds in a trace. Each rank has an equal share.
const MAX_SLICES: usize = 500_000;

/// Events per control message. The longest events then fit in a message's 64 KiB.
const EVENTS_PER_MESSAGE: usize = 128;

/// How often a rank drains its buffer.
const FLUSH_PERIOD: Duration = Duration::from_millis(50);

/// How long a rank that leaves the job waits for the trace to be delivered.
const LEAVE_GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
enum TraceMessage {
    /// Asks rank 0 for its time. Holds the sender's time.
    Ping(i64),
    /// The time in the ping, and rank 0's time when the ping arrived.
    Pong(i64, i64),
    /// Events, with times converted to rank 0's clock.
    Events(Vec<TraceEvent>),
}

impl TraceMessage {
    fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("postcard can encode every type in a trace message")
    }
}

/// An input to a tracer's thread.
enum ThreadCommand {
    Time { sent_at: i64, remote_time: i64, received_at: i64 },
    Events(u32, Vec<TraceEvent>),
    Gone(u32, Gone),
    Leave,
}

/// One rank's tracer. Dropping it sends the rank's remaining events.
pub struct Tracer {
    buffer: Arc<EventBuffer>,
    commands: Sender<ThreadCommand>,
    thread: Option<JoinHandle<()>>,
    process: Process,
}

impl Tracer {
    /// Starts tracing. Only rank 0 passes a `file`.
    pub fn start(job: &Job, file: Option<TraceFile>) -> io::Result<Self> {
        let buffer = Arc::new(EventBuffer::new(MAX_SLICES.div_ceil(job.ranks().len())));
        let (commands, receiver) = mpsc::channel();
        let channel = job.open(CHANNEL, Arc::new(MessageHandler(commands.clone())));
        let job = job.clone();
        let drained = buffer.clone();
        let work = move || match file {
            Some(file) => run_collector(&job, file, &drained, &receiver, channel),
            None => run_sender(&drained, &receiver, &channel),
        };
        let thread = thread::Builder::new().name("oxccl-trace".into()).spawn(work)?;
        Ok(Self { buffer, commands, thread: Some(thread), process: Process::current() })
    }

    /// The profiler that feeds this tracer.
    pub fn profiler(&self) -> ProfilerBox {
        ProfilerBox::from_value(TraceProfiler(self.buffer.clone()), TD_Opaque)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.process.is_current() {
            // A forked child does not have the thread.
            return std::mem::forget(thread);
        }
        // These fail only if the thread panicked, and the panic has already been reported.
        let _ = self.commands.send(ThreadCommand::Leave);
        let _ = thread.map(JoinHandle::join);
    }
}

/// Receives the channel's events on the bootstrap thread, and forwards them to the tracer's thread.
struct MessageHandler(Sender<ThreadCommand>);

impl EventHandler for MessageHandler {
    fn deliver(&self, event: oxccl_bootstrap::Event) -> Option<Vec<u8>> {
        use oxccl_bootstrap::Event::{Announcement, Gone, Message};
        let command = match event {
            Message { from, bytes } => match postcard::from_bytes(&bytes).ok()? {
                TraceMessage::Ping(sent_at) => {
                    return Some(TraceMessage::Pong(sent_at, now()).encode());
                }
                TraceMessage::Pong(sent_at, remote_time) => {
                    ThreadCommand::Time { sent_at, remote_time, received_at: now() }
                }
                TraceMessage::Events(events) => ThreadCommand::Events(from, events),
            },
            Gone { rank, why } => ThreadCommand::Gone(rank, why),
            Announcement { .. } => return None,
        };
        self.0.send(command).ok().and(None)
    }
}

/// The thread of every rank except 0. It sends no events until rank 0 has answered its pings, which
/// also proves that rank 0 has opened the channel.
fn run_sender(buffer: &EventBuffer, commands: &Receiver<ThreadCommand>, channel: &ControlChannel) {
    let ping = || channel.send(0, TraceMessage::Ping(now()).encode());
    let mut offset = ClockOffset::default();
    let mut next_flush = Instant::now();
    let mut leave_deadline = None;
    while leave_deadline.is_none_or(|moment| !offset.is_known() && Instant::now() < moment) {
        match commands.recv_timeout(next_flush.saturating_duration_since(Instant::now())) {
            Ok(ThreadCommand::Time { sent_at, remote_time, received_at }) => {
                offset.add_sample(sent_at, remote_time, received_at);
                if !offset.is_known() {
                    ping();
                }
            }
            Ok(ThreadCommand::Leave) => leave_deadline = Some(Instant::now() + LEAVE_GRACE),
            Ok(ThreadCommand::Events(..) | ThreadCommand::Gone(..)) => {}
            Err(_) => {
                let events = if offset.is_known() { buffer.take() } else { Vec::new() };
                if !offset.is_known() || !events.is_empty() {
                    ping();
                }
                send_events(channel, events, &offset);
                next_flush = Instant::now() + FLUSH_PERIOD;
            }
        }
    }
    if offset.is_known() {
        send_events(channel, buffer.take(), &offset);
    }
}

fn send_events(channel: &ControlChannel, events: Vec<TraceEvent>, offset: &ClockOffset) {
    let mut events =
        events.into_iter().map(|event| TraceEvent { at: offset.apply(event.at), ..event });
    while events.len() > 0 {
        channel.send(
            0,
            TraceMessage::Events(events.by_ref().take(EVENTS_PER_MESSAGE).collect()).encode(),
        );
    }
}

/// Rank 0's thread. It keeps the channel open until the other ranks have left.
fn run_collector(
    job: &Job,
    mut file: TraceFile,
    buffer: &EventBuffer,
    commands: &Receiver<ThreadCommand>,
    _open: ControlChannel,
) {
    file.name_ranks(job.ranks().iter().map(|info| info.host_name.as_str()));
    let mut present: BTreeSet<u32> = (1..job.ranks().len() as u32).collect();
    let mut next_flush = Instant::now();
    let mut leave_deadline = None;
    while leave_deadline.is_none_or(|moment| !present.is_empty() && Instant::now() < moment) {
        match commands.recv_timeout(next_flush.saturating_duration_since(Instant::now())) {
            Ok(ThreadCommand::Events(rank, events)) => {
                file.append(rank, events);
                // Extend the deadline while a rank is still sending its backlog.
                leave_deadline = leave_deadline.map(|_| Instant::now() + LEAVE_GRACE);
            }
            Ok(ThreadCommand::Gone(rank, why)) => {
                present.remove(&rank);
                if let Gone::Died(how) = why {
                    let body = EventKind::Died(how);
                    file.append(
                        rank,
                        vec![TraceEvent { at: now(), communicator: 0, track: 0, body }],
                    );
                }
            }
            Ok(ThreadCommand::Leave) => leave_deadline = Some(Instant::now() + LEAVE_GRACE),
            Ok(ThreadCommand::Time { .. }) | Err(_) => {}
        }
        if Instant::now() >= next_flush {
            file.append(0, buffer.take());
            next_flush = Instant::now() + FLUSH_PERIOD;
        }
    }
    file.append(0, buffer.take());
}
