//! A rank's events, from when an engine sees them until they are sent.

use std::sync::{Arc, Mutex, MutexGuard};

use oxccl_abi::Call;
use oxccl_engine::{Observer, ProfileEvent};
use oxccl_os::lock;
use serde::{Deserialize, Serialize};

use super::clock::now;

/// The most peers that an event names, and the most characters of an algorithm's name.
const PEERS_NAMED: usize = 16;
const NAME_LENGTH: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Event {
    pub(super) at: i64,
    pub(super) communicator: u64,
    /// Calls are in lane 0. Rounds overlap, so each takes the first other lane that is free.
    pub(super) lane: usize,
    pub(super) what: What,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum What {
    /// A call of this collective begins.
    Call(String, Box<CallDetails>),
    /// A round of this kind begins.
    Round(String, RoundDetails),
    /// What began last in the lane ends.
    End,
    /// The rank has used up its share of the trace.
    Full,
    /// The rank died; the text says how that is known.
    Died(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct CallDetails {
    number: u64,
    algorithm: String,
    /// Of the larger buffer.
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

pub(super) struct Log(Mutex<Pages>);

struct Pages {
    events: Vec<Event>,
    /// How many more calls and rounds may begin, until one has been turned away.
    room: Option<usize>,
}

impl Log {
    /// A log that takes `room` calls and rounds in its life.
    pub(super) fn new(room: usize) -> Self {
        Self(Mutex::new(Pages { events: Vec::new(), room: Some(room) }))
    }

    pub(super) fn take(&self) -> Vec<Event> {
        std::mem::take(&mut self.pages().events)
    }

    fn pages(&self) -> MutexGuard<'_, Pages> {
        lock(&self.0)
    }
}

/// Writes one communicator's events in the log, with ranks as the job numbers them.
pub(super) struct Recorder {
    log: Arc<Log>,
    communicator: u64,
    ranks: Arc<[u32]>,
    in_call: bool,
    /// The step and round in each lane after the first.
    lanes: Vec<Option<(usize, usize)>>,
}

impl Recorder {
    pub(super) fn new(log: Arc<Log>, communicator: u64, ranks: Arc<[u32]>) -> Self {
        Self { log, communicator, ranks, in_call: false, lanes: Vec::new() }
    }

    /// Records a beginning if there is room, and says whether there was.
    fn begin(&self, at: i64, lane: usize, what: impl FnOnce() -> What) -> bool {
        let mut pages = self.log.pages();
        let Some(room) = pages.room else { return false };
        pages.room = room.checked_sub(1);
        let what = if room > 0 { what() } else { What::Full };
        pages.events.push(Event { at, communicator: self.communicator, lane, what });
        room > 0
    }

    fn end(&self, at: i64, lane: usize) {
        let end = Event { at, communicator: self.communicator, lane, what: What::End };
        self.log.pages().events.push(end);
    }

    fn describe(&self, number: u64, call: &Call<'_>, algorithm: &str) -> What {
        let sums = [call.input_counts(), call.output_counts()].map(|counts| counts.iter().sum());
        let bytes = match call.collective.is_uneven() {
            true => sums.into_iter().fold(call.count, usize::max) * call.element_size,
            false => call.bytes(self.ranks.len()),
        };
        let details = CallDetails {
            number,
            algorithm: algorithm.chars().take(NAME_LENGTH).collect(),
            bytes,
            r#type: call.data_type.to_string(),
            op: call.collective.reduces().then(|| call.op.to_string()),
            root: call.collective.is_rooted().then(|| self.ranks[call.root]),
        };
        What::Call(call.collective.to_string(), Box::new(details))
    }
}

impl Observer for Recorder {
    fn now(&self) -> i64 {
        now()
    }

    fn on_event(&mut self, at: i64, sight: ProfileEvent<'_>) {
        match sight {
            ProfileEvent::CallBegan { number, call, algorithm } => {
                self.in_call = self.begin(at, 0, || self.describe(number, call, algorithm));
            }
            ProfileEvent::RoundBegan { step, round, kind, peers, count } => {
                let free = self.lanes.iter().position(Option::is_none).unwrap_or(self.lanes.len());
                let what = || {
                    let peers = peers.iter().take(PEERS_NAMED).map(|&peer| self.ranks[peer]);
                    let details = RoundDetails { step, round, count, peers: peers.collect() };
                    What::Round(kind.into(), details)
                };
                if self.begin(at, free + 1, what) {
                    self.lanes.resize(self.lanes.len().max(free + 1), None);
                    self.lanes[free] = Some((step, round));
                }
            }
            ProfileEvent::RoundEnded { step, round } => {
                if let Some(lane) = self.lanes.iter().position(|&it| it == Some((step, round))) {
                    self.lanes[lane] = None;
                    self.end(at, lane + 1);
                }
            }
            ProfileEvent::CallEnded if self.in_call => self.end(at, 0),
            ProfileEvent::CallEnded => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_abi::{Collective, DataType};

    use super::{
        super::{BATCH, Letter},
        *,
    };

    fn record(room: usize, calls: usize, algorithm: &str) -> Vec<Event> {
        let log = Arc::new(Log::new(room));
        let mut recorder = Recorder::new(log.clone(), u64::MAX, [7, 9].into());
        let call = &Call::new(Collective::REDUCE_SCATTER, DataType::F8E4M3, usize::MAX / 2);
        for _ in 0..calls {
            let round =
                ProfileEvent::RoundBegan { step: 0, round: 0, kind: "send", peers: &[1], count: 1 };
            recorder.on_event(now(), ProfileEvent::CallBegan { number: u64::MAX, call, algorithm });
            recorder.on_event(now(), round);
            recorder.on_event(now(), ProfileEvent::RoundEnded { step: 0, round: 0 });
            recorder.on_event(now(), ProfileEvent::CallEnded);
        }
        log.take()
    }

    #[test]
    fn a_full_log_says_so_once_and_ends_what_began() {
        let events = record(3, 10, "ring");
        let seen: Vec<&What> = events.iter().map(|event| &event.what).collect();
        use What::{Call, End, Full, Round};
        assert!(
            matches!(seen[..], [Call(..), Round(..), End, End, Call(..), Full, End]),
            "{seen:?}"
        );
    }

    #[test]
    fn a_batch_of_the_longest_events_fits_in_a_letter() {
        let events = record(usize::MAX, BATCH, &"🌲".repeat(1000)).into_iter().step_by(4);
        assert!(Letter::Events(events.collect()).encode().len() <= 64 << 10);
    }
}
