//! Failures that are certain but whose cause is not yet known, and calls that differ between ranks.
//!
//! A broken link may mean that the peer has died, and an unexpected frame may mean that the peer
//! made a different call. So the engine pauses briefly to learn the cause before it fails.
//!
//! Several pairs of ranks may each find that their calls differ. Each reports its finding to the
//! lowest rank that is still present, the *arbiter*, which answers all with the first finding that
//! it got. So every rank reports the same error.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use oxccl_link::{LinkError, LinkErrorKind, MatchInfo, encode};
use oxccl_select::{CallDescription, Label};

use super::Engine;
use crate::{
    CommError, ErrorKind,
    messages::{EngineMsg, status_request},
    schedule::StepKey,
};

/// How long a failed link waits for the peer's own error, or for word of its death.
const CAUSE_TIMEOUT: Duration = Duration::from_millis(500);

/// How long a mismatch waits for an answer. Only a rank that is stopped gives none.
const MISMATCH_TIMEOUT: Duration = Duration::from_secs(1);

/// A failure whose cause is being established. The engine moves no data while it has one, and
/// reports `failure` if it finds no better explanation.
pub(super) struct PendingFailure {
    failure: CommError,
    since: Option<Instant>,
    awaited: AwaitedAnswer,
}

#[derive(Clone, Copy)]
enum AwaitedAnswer {
    /// Why the link failed.
    LinkCause,
    /// The peer's call of this number. For a frame of the right call, there are also the key of the
    /// step that sent it and the key that was expected.
    PeerCall(u64, Option<(StepKey, StepKey)>),
    /// Which mismatch all ranks are to report, as decided by this arbiter.
    MismatchDecision(usize),
}

impl Engine {
    fn set_pending_failure(&mut self, failure: CommError, awaited: AwaitedAnswer) {
        self.pending_failure = Some(Box::new(PendingFailure { failure, since: None, awaited }));
    }

    /// Handles an error of the link to `peer`.
    #[cold]
    pub(super) fn link_failed(&mut self, peer: usize, error: LinkError) {
        let why = match *error.0 {
            LinkErrorKind::Link(why) => why,
            // Nothing from the peer could explain this better, so there is nothing to wait for.
            LinkErrorKind::Exhausted(why) => return self.fail_exhausted(&why),
        };
        let [me, other] = [self.context.comm.rank, peer].map(|rank| self.context.oob.name(rank));
        let text = format!("there is no working link between {me} and {other}: {why}");
        if self.pending_failure.is_none() {
            self.set_pending_failure(
                CommError { kind: ErrorKind::Transport, rank: peer, text },
                AwaitedAnswer::LinkCause,
            );
        }
    }

    /// Fails because `peer` sent a chunk of `sent` bytes, which is more than the `room` in this
    /// rank's plan, or is not a whole number of elements.
    #[cold]
    pub(super) fn wrong_chunk(&mut self, peer: usize, sent: usize, room: usize) {
        let [me, other] = [self.context.comm.rank, peer].map(|rank| self.context.oob.name(rank));
        let history = &self.control.recorder.history;
        let number = history.latest();
        let call = history.get(number).map_or("a collective".into(), |call| call.numbered(number));
        let text = format!(
            "in {call}, {other} sent a chunk of {sent} bytes, but {me} expected at most {room}, in \
             whole elements. The two ranks built different plans for the same call. Check that \
             both load the same algorithm plugins"
        );
        if self.pending_failure.is_none() {
            let failure = CommError { kind: ErrorKind::Transport, rank: peer, text };
            self.set_pending_failure(failure, AwaitedAnswer::LinkCause);
        }
    }

    /// Asks `peer` about the call whose frame arrived where a frame for the `expected` step was
    /// due.
    pub(super) fn query_frame(&mut self, peer: usize, match_info: MatchInfo, expected: StepKey) {
        let Some((execution, schedule)) = self.collectives.running() else { return };
        self.query_call(
            peer,
            (execution.sequence, schedule.description),
            Some((match_info, expected)),
        );
    }

    /// Asks `peer` why its data does not belong to this rank's `call`, which has that `sequence`.
    /// If the data came in a `frame`, that has the frame's match information and the expected key.
    pub(super) fn query_call(
        &mut self,
        peer: usize,
        (sequence, call): (u64, CallDescription),
        frame: Option<(MatchInfo, StepKey)>,
    ) {
        let text = format!(
            "{} is in {}, and received data that does not match, which {} sent{}. Every rank must \
             make the same calls in the same order{}",
            self.context.oob.name(self.context.comm.rank),
            call.numbered(sequence),
            self.context.oob.name(peer),
            frame.map_or(" in another call or with another count".into(), |frame| format!(
                " in its call {}",
                frame.0.sequence
            )),
            // A device reports only that a message was not the expected one.
            frame.map_or(". If they do, look for a wrong lag in the algorithm's plans", |_| "")
        );
        let keys =
            frame.filter(|frame| frame.0.sequence == sequence).map(|(match_info, expected)| {
                (StepKey::within(match_info.signature, call.signature()), expected)
            });
        let number = frame.map_or(sequence, |frame| frame.0.sequence.min(sequence));
        self.context.oob.send(peer, status_request(&self.context.comm, number));
        let failure = CommError { kind: ErrorKind::Mismatch, rank: peer, text };
        self.set_pending_failure(failure, AwaitedAnswer::PeerCall(number, keys));
    }

    /// Turns the pending failure into a failure, once the answer has come or the time is up.
    pub(super) fn resolve_pending_failure(&mut self, now: Instant) {
        let Some(pending_failure) = &mut self.pending_failure else { return };
        let peer = pending_failure.failure.rank;
        let since = *pending_failure.since.get_or_insert(now);
        let limit = if let AwaitedAnswer::LinkCause = pending_failure.awaited {
            CAUSE_TIMEOUT
        } else {
            MISMATCH_TIMEOUT
        };
        let failure = pending_failure.failure.clone();
        let awaited = pending_failure.awaited;
        match awaited {
            AwaitedAnswer::MismatchDecision(arbiter) if self.watchdog.is_gone(arbiter) => {
                self.report_mismatch(failure)
            }
            AwaitedAnswer::PeerCall(number, _) if self.compare_with_departed(peer, number) => {}
            AwaitedAnswer::LinkCause | AwaitedAnswer::PeerCall(..)
                if self.watchdog.is_dead(peer) =>
            {
                self.fail(self.watchdog.death(&*self.context.oob).unwrap_or(failure));
            }
            _ if now >= since + limit => self.fail(failure),
            _ => {}
        }
    }

    /// As [`Self::compare`], with the last calls that `peer` sent as it left.
    pub(super) fn compare_with_departed(&mut self, peer: usize, number: u64) -> bool {
        self.compare(
            peer,
            number,
            self.watchdog.last_calls(peer).and_then(|calls| calls.get(number)),
        )
    }

    /// Returns whether `theirs`, a peer's call of this number, differs from this rank's in its
    /// arguments, counts or plan. If so, the communicator is about to fail.
    pub(super) fn compare(
        &mut self,
        peer: usize,
        number: u64,
        theirs: Option<CallDescription>,
    ) -> bool {
        let Some((mine, theirs)) = self.control.recorder.history.get(number).zip(theirs) else {
            return false;
        };
        let keys = match self.pending_failure.as_deref() {
            Some(PendingFailure { awaited: AwaitedAnswer::MismatchDecision(_), .. }) => {
                return false;
            }
            Some(PendingFailure {
                awaited: AwaitedAnswer::PeerCall(asked, keys), failure, ..
            }) => keys.filter(|_| *asked == number && failure.rank == peer),
            _ => None,
        };
        let rank = self.context.comm.rank;
        let name = |rank| self.context.oob.name(rank);
        // Classes need to match only between a sender and its receiver, and `keys` shows that the
        // peer has sent to this rank.
        let labels = [mine.label(), theirs.label()];
        let classes_differ = !Label::classes_match(labels[0].class, labels[1].class);
        let mut calls = [(rank, mine), (peer, theirs)];
        calls.sort_by_key(|call| call.0);
        let arguments = |call: CallDescription| call.shared().without_choice();
        let text = if arguments(mine) != arguments(theirs) || keys.is_some() && classes_differ {
            let [first, second] = calls.map(|(rank, call)| format!("{} called {call}", name(rank)));
            format!("call {number} differs between ranks: {first}, and {second}")
        } else if mine.shared() != theirs.shared() {
            let chooser = &self.planner().chooser;
            let [first, second] = calls
                .map(|(rank, call)| format!("{} chose {}", name(rank), chooser.choice_in(&call)));
            let tuners = Vec::from_iter(chooser.tuners.iter().map(|tuner| tuner.name.as_str()));
            format!(
                "the ranks chose differently for call {number}, {mine}: {first}, and {second}. The \
                 tuner {} must make the same edits on every rank",
                tuners.join(" or ")
            )
        } else if let Some((sent, expected)) = keys.filter(|k| k.0.position() != k.1.position()) {
            // On a device the engine does not know which algorithm runs.
            let algorithm = self
                .latest_algorithm()
                .map_or("the algorithm".into(), |it| format!("algorithm {it}"));
            format!(
                "the plans of call {number}, {mine}, do not fit together: send {} of {} came where \
                 receive {} of {} was due. Most likely {algorithm} gives a step a wrong lag; run \
                 `oxccl plugin check` on its plugin",
                sent.position(),
                name(peer),
                expected.position(),
                name(rank)
            )
        } else if let Some((sent, expected)) = keys {
            let (size, unit) = match labels.map(|label| u64::from(label.element_size)) {
                _ if labels[0].code == 0 => (mine.element_size(), "elements"),
                [size, other] if size > 0 && size == other => (size, "elements"),
                _ => (1, "bytes"),
            };
            format!(
                "the counts of call {number}, {mine}, differ between ranks: {} sends {} {unit}, \
                 and {} expects {}",
                name(peer),
                sent.bytes() / size,
                name(rank),
                expected.bytes() / size
            )
        } else {
            return false;
        };
        self.report_mismatch(CommError { kind: ErrorKind::Mismatch, rank: peer, text });
        true
    }

    /// Sends a mismatch to the arbiter, or decides it here if this rank is the arbiter.
    fn report_mismatch(&mut self, failure: CommError) {
        match (0..self.context.comm.rank).find(|&rank| !self.watchdog.is_gone(rank)) {
            Some(arbiter) => {
                self.context.oob.send(arbiter, encode(&EngineMsg::MismatchReport(failure.clone())));
                self.set_pending_failure(failure, AwaitedAnswer::MismatchDecision(arbiter));
            }
            None => self.fail(self.control.recorder.decide_mismatch(failure)),
        }
    }

    /// Sends each peer this rank's last calls, so that it can still explain a mismatch after this
    /// rank has left.
    pub(super) fn leave_last_calls(&self) {
        let message = encode(&EngineMsg::LastCalls(self.control.recorder.history.unconfirmed()));
        let peers = self.context.links.entries.iter().map(|entry| entry.peer);
        let peers =
            peers.filter(|&peer| peer != self.context.comm.rank && !self.watchdog.is_gone(peer));
        BTreeSet::from_iter(peers)
            .into_iter()
            .for_each(|peer| self.context.oob.send(peer, message.clone()));
    }
}
