//! Detects connections that have died without an error at this end.
//!
//! While a call waits for a link on which nothing moves, this rank asks the peer for its frame
//! counts. That makes the peer poll its own connections, which may show it an error. If the peer
//! keeps answering that it has sent frames of which no more bytes arrive, the connections are dead.
//! If it keeps answering that it has a frame whose send has not completed here, the network has
//! lost that completion.

use std::{
    mem,
    time::{Duration, Instant},
};

use crate::{Counts, net::NetLink};

/// How long a link makes no progress before each question.
const ASK_AFTER: Duration = Duration::from_millis(500);

/// After this many such answers in a row the connections are dropped, if there are other paths.
/// Each drop doubles the limit, so that a link that is only slow gets through.
const MAX_BAD_ANSWERS: u32 = 3;
/// The same limit if there are no other paths, and the most that doubling reaches. A link must
/// therefore deliver something in about 10 s.
const MAX_BAD_ANSWERS_ON_LAST_PATH: u32 = 20;

/// After this many such answers in a row, errors and `oxccl status` name the link as stalled.
const BAD_ANSWERS_TO_REPORT: u32 = 2;

/// What a peer's answer shows.
pub(super) enum ProbeFinding {
    /// Nothing yet.
    Nothing,
    /// What the peer sent has arrived, or is arriving.
    Healthy,
    Stalled,
    /// The connections should be dropped. `rail` is the position of one that lags.
    Dead {
        rail: usize,
    },
    /// The connections should be replaced, because a send that was delivered does not complete.
    StuckSend,
}

/// How soon connections that do not deliver are dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DropPolicy {
    /// There are other paths.
    Soon,
    /// These are the last paths.
    Late,
    /// The network reports its own failures.
    Never,
}

#[derive(Default)]
pub(super) struct StallProbe {
    progress: u64,
    frames_sent: u64,
    /// When a call was first seen waiting since the link last moved, or the peer last answered.
    since: Option<Instant>,
    /// The link's count of bytes at that time.
    bytes_received: u64,
    is_asking: bool,
    bad_answers: u32,
    stuck_answers: u32,
    times_dropped: u32,
}

impl StallProbe {
    /// Starts afresh, on new connections.
    pub(super) fn reset(&mut self) {
        *self = Self { times_dropped: self.times_dropped, ..Self::default() };
    }

    /// Whether to ask the peer now.
    pub(super) fn is_due(&mut self, link: &mut NetLink, now: Instant) -> bool {
        let is_awaited = link.take_awaited();
        let has_progressed = self.progress != link.progress();
        if has_progressed {
            self.reset();
            self.progress = link.progress();
        }
        let has_sent = mem::replace(&mut self.frames_sent, link.frames_sent()) != self.frames_sent;
        // The wait that was recorded may be over by now. Timing it would count the program's own
        // time between two calls as a stall.
        if has_progressed || has_sent {
            self.since = None;
            return false;
        }
        if !is_awaited || self.is_asking {
            return false;
        }
        if self.since.is_none() {
            self.bytes_received = link.bytes_received();
        }
        self.is_asking = now >= *self.since.get_or_insert(now) + ASK_AFTER;
        self.is_asking
    }

    /// Handles the peer's answer.
    pub(super) fn on_answer(
        &mut self,
        link: &mut NetLink,
        peer: Counts,
        policy: DropPolicy,
    ) -> ProbeFinding {
        if !mem::take(&mut self.is_asking) || self.progress != link.progress() {
            return ProbeFinding::Nothing;
        }
        self.since = None;
        if link.has_stuck_send(peer) {
            self.stuck_answers += 1;
            let is_patient = policy == DropPolicy::Never;
            let limit = if is_patient { MAX_BAD_ANSWERS_ON_LAST_PATH } else { MAX_BAD_ANSWERS };
            let is_stuck = self.stuck_answers >= limit;
            return if is_stuck { ProbeFinding::StuckSend } else { ProbeFinding::Nothing };
        }
        self.stuck_answers = 0;
        let is_silent = self.bytes_received == link.bytes_received();
        let Some(rail) = link.lagging_rail(peer).filter(|_| is_silent) else {
            self.bad_answers = 0;
            return ProbeFinding::Healthy;
        };
        self.bad_answers += 1;
        let doubled = MAX_BAD_ANSWERS << self.times_dropped.min(8);
        let limit = match policy {
            DropPolicy::Soon => doubled.min(MAX_BAD_ANSWERS_ON_LAST_PATH),
            DropPolicy::Late => MAX_BAD_ANSWERS_ON_LAST_PATH,
            DropPolicy::Never => u32::MAX,
        };
        if self.bad_answers >= limit {
            self.times_dropped += 1;
            ProbeFinding::Dead { rail }
        } else if self.bad_answers >= BAD_ANSWERS_TO_REPORT {
            ProbeFinding::Stalled
        } else {
            ProbeFinding::Nothing
        }
    }
}
