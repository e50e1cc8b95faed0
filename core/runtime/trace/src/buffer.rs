//! The trace's profiler, which buffers a rank's events until they are sent to rank 0.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use abi_stable::{sabi_trait::TD_Opaque, std_types::RSome};
use oxccl_abi::{
    CallInfo, CommProfiler, CommProfilerBox, CommunicatorInfo, Event, EventMask, Outcome, Profiler,
};
use oxccl_os::lock;
use serde::{Deserialize, Serialize};

/// The most peers in one event, and the most characters in an algorithm's name.
const MAX_PEERS: usize = 16;
const MAX_NAME_LENGTH: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct TraceEvent {
    pub(super) at: i64,
    pub(super) communicator: u64,
    /// Calls are on track 0. Rounds overlap, so each takes the first free track after that.
    pub(super) track: usize,
    pub(super) body: EventKind,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum EventKind {
    /// A call of this collective begins.
    Call(String, Box<CallDetails>),
    /// A round of this kind begins.
    Round(String, RoundDetails),
    /// The latest call or round on the track ends.
    End,
    /// The rank has used up its share of the trace.
    Full,
    /// The rank died. The text says how the death was detected.
    Died(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct CallDetails {
    number: u64,
    algorithm: String,
    /// The size of the larger buffer.
    bytes: usize,
    r#type: String,
    op: Option<String>,
    root: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct RoundDetails {
    step: usize,
    round: usize,
    count: usize,
    pub(super) peers: Vec<u32>,
}

pub(super) struct EventBuffer(Mutex<BufferState>);

struct BufferState {
    events: Vec<TraceEvent>,
    /// How many more calls and rounds may begin. `None` once the overflow has been recorded.
    capacity: Option<usize>,
}

impl EventBuffer {
    /// A buffer that accepts `capacity` calls and rounds in total.
    pub(super) fn new(capacity: usize) -> Self {
        Self(Mutex::new(BufferState { events: Vec::new(), capacity: Some(capacity) }))
    }

    pub(super) fn take(&self) -> Vec<TraceEvent> {
        std::mem::take(&mut self.state().events)
    }

    fn state(&self) -> MutexGuard<'_, BufferState> {
        lock(&self.0)
    }
}

pub(super) struct TraceProfiler(pub(super) Arc<EventBuffer>);

impl Profiler for TraceProfiler {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Outcome<CommProfilerBox> {
        let trace = CommTrace {
            buffer: self.0.clone(),
            communicator: communicator.id,
            ranks: communicator.job_ranks().into(),
            in_call: false,
            tracks: Vec::new(),
            enqueued: VecDeque::new(),
        };
        Outcome::ROk(CommProfilerBox::from_value(trace, TD_Opaque))
    }
}

/// Writes one communicator's events to the buffer, translating its ranks to the job's ranks.
struct CommTrace {
    buffer: Arc<EventBuffer>,
    communicator: u64,
    ranks: Box<[u32]>,
    in_call: bool,
    /// The step and round that occupy each track after track 0.
    tracks: Vec<Option<(usize, usize)>>,
    /// The collectives that a device has yet to begin, each with its id.
    enqueued: VecDeque<(u64, EventKind)>,
}

impl CommTrace {
    /// Records the start of a call or round. Returns false if the buffer is full.
    fn begin(&self, at: i64, track: usize, body: impl FnOnce() -> EventKind) -> bool {
        let mut state = self.buffer.state();
        let Some(capacity) = state.capacity else { return false };
        state.capacity = capacity.checked_sub(1);
        let body = if capacity > 0 { body() } else { EventKind::Full };
        state.events.push(TraceEvent { at, communicator: self.communicator, track, body });
        capacity > 0
    }

    fn end(&self, at: i64, track: usize) {
        let end = TraceEvent { at, communicator: self.communicator, track, body: EventKind::End };
        self.buffer.state().events.push(end);
    }

    fn describe(&self, number: u64, call: &CallInfo<'_>) -> EventKind {
        let details = CallDetails {
            number,
            algorithm: call.algorithm.chars().take(MAX_NAME_LENGTH).collect(),
            bytes: call.bytes,
            r#type: call.data_type.to_string(),
            op: call.collective.reduces().then(|| call.op.to_string()),
            root: call.collective.is_rooted().then(|| self.ranks[call.root]),
        };
        EventKind::Call(call.collective.to_string(), Box::new(details))
    }
}

impl CommProfiler for CommTrace {
    fn mask(&self) -> EventMask {
        EventMask::CALLS | EventMask::STEPS | EventMask::DEVICE
    }

    fn on_event(&mut self, time: u64, event: &Event<'_>) -> Outcome<()> {
        let at = time as i64;
        match *event {
            Event::CallBegan { number, call } => {
                self.in_call = self.begin(at, 0, || self.describe(number, &call));
            }
            Event::StepBegan { step, round, kind, peers, count } => {
                let free =
                    self.tracks.iter().position(Option::is_none).unwrap_or(self.tracks.len());
                let body = || {
                    let peers = peers.iter().take(MAX_PEERS).map(|&peer| self.ranks[peer]);
                    let details = RoundDetails { step, round, count, peers: peers.collect() };
                    EventKind::Round(kind.to_string(), details)
                };
                if self.begin(at, free + 1, body) {
                    self.tracks.resize(self.tracks.len().max(free + 1), None);
                    self.tracks[free] = Some((step, round));
                }
            }
            Event::StepEnded { step, round } => {
                if let Some(track) = self.tracks.iter().position(|&it| it == Some((step, round))) {
                    self.tracks[track] = None;
                    self.end(at, track + 1);
                }
            }
            Event::DeviceEnqueued { id, is_captured: false, call: RSome(call), .. } => {
                self.enqueued.push_back((id, self.describe(id, &call)));
            }
            Event::DeviceBegan { id } => {
                let call = self.enqueued.pop_front_if(|call| call.0 == id);
                self.in_call = call.is_some_and(|call| self.begin(at, 0, || call.1));
            }
            Event::CallEnded { .. } | Event::DeviceEnded { .. } if self.in_call => self.end(at, 0),
            _ => {}
        }
        Outcome::ROk(())
    }
}

#[cfg(test)]
mod tests {
    use oxccl_abi::{Collective, DataType, Protocol, ReduceOp, StepKind};

    use super::{
        super::{EVENTS_PER_MESSAGE, TraceMessage},
        *,
    };

    fn record(capacity: usize, calls: usize, algorithm: &str) -> Vec<TraceEvent> {
        let buffer = Arc::new(EventBuffer::new(capacity));
        let communicator = CommunicatorInfo::new(u64::MAX, 0, 0, &[7, 9], &[0, 0]);
        let mut trace = TraceProfiler(buffer.clone()).open(&communicator).unwrap();
        let call = CallInfo {
            collective: Collective::REDUCE_SCATTER,
            data_type: DataType::F8E4M3,
            op: ReduceOp::SCALED_SUM,
            protocol: Protocol::SIMPLE,
            root: 0,
            count: usize::MAX / 2,
            bytes: usize::MAX,
            algorithm: algorithm.into(),
        };
        let (number, kind, peers) = (u64::MAX, StepKind::SEND, [1][..].into());
        let events = [
            Event::CallBegan { number, call },
            Event::StepBegan { step: 0, round: 0, kind, peers, count: 1 },
            Event::StepEnded { step: 0, round: 0 },
            Event::CallEnded { number },
        ];
        for event in events.iter().cycle().take(events.len() * calls) {
            trace.on_event(oxccl_engine::event_time(), event).unwrap();
        }
        buffer.take()
    }

    #[test]
    fn a_full_buffer_reports_overflow_once_and_ends_open_slices() {
        let events = record(3, 10, "ring");
        let seen: Vec<&EventKind> = events.iter().map(|event| &event.body).collect();
        use EventKind::{Call, End, Full, Round};
        assert!(
            matches!(seen[..], [Call(..), Round(..), End, End, Call(..), Full, End]),
            "{seen:?}"
        );
    }

    #[test]
    fn a_batch_of_the_longest_events_fits_in_a_control_message() {
        let events =
            record(usize::MAX, EVENTS_PER_MESSAGE, &"🌲".repeat(1000)).into_iter().step_by(4);
        assert!(TraceMessage::Events(events.collect()).encode().len() <= 64 << 10);
    }
}
