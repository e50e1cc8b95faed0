//! Failures that are certain while their cause is being established, and calls that differ.
//!
//! Several pairs of ranks may each find that their calls differ. Each brings its finding to the
//! first rank that is still there, which answers all with the first that it got.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use oxccl_link::{LinkError, LinkErrorKind, MatchInfo, encode};
use oxccl_select::Description;

use super::Engine;
use crate::{
    ErrorKind, Failure,
    letter::{Letter, question},
    program::StepKey,
};

/// How long a doubt waits for a peer's own word, or for news of its death.
const DOUBT_LASTS: Duration = Duration::from_millis(500);

/// How long it waits for an answer about calls, which only a rank that is stopped does not give.
const DISPUTE_LASTS: Duration = Duration::from_secs(1);

/// The engine stands still while it has one, and settles for its failure if no better is found.
pub(super) struct Doubt {
    failure: Failure,
    since: Option<Instant>,
    question: Question,
}

#[derive(Clone, Copy)]
enum Question {
    /// Why did the link fail?
    Cause,
    /// What was the peer's call of this number? For a frame of the right call, there are the key
    /// of the step that sent it, and the key that was expected.
    Call(u64, Option<(StepKey, StepKey)>),
    /// Which mismatch does this rank say that all are to report?
    Ruling(usize),
}

impl Engine {
    fn raise(&mut self, failure: Failure, question: Question) {
        self.doubt = Some(Box::new(Doubt { failure, since: None, question }));
    }

    #[cold]
    pub(super) fn fault(&mut self, peer: usize, fault: LinkError) {
        let why = match *fault.0 {
            LinkErrorKind::Link(why) => why,
            // No word from the peer could explain this better, so there is nothing to wait for.
            LinkErrorKind::Exhausted(why) => return self.exhaust(&why),
        };
        let [me, other] = [self.context.comm.rank, peer].map(|rank| self.context.oob.name(rank));
        let text = format!("there is no working link between {me} and {other}: {why}");
        if self.doubt.is_none() {
            self.raise(Failure { kind: ErrorKind::Transport, rank: peer, text }, Question::Cause);
        }
    }

    /// Asks `peer` about the call whose frame came where one for the `expected` step was due.
    pub(super) fn query_frame(&mut self, peer: usize, label: MatchInfo, expected: StepKey) {
        let Some((run, program)) = self.collectives.running() else { return };
        self.query_call(peer, (run.sequence, program.description), Some((label, expected)));
    }

    /// Asks `peer` why its data does not belong to this rank's `call`, which has that `sequence`.
    /// If it came in a `frame`, there are the frame's label and the key that was expected.
    pub(super) fn query_call(
        &mut self,
        peer: usize,
        (sequence, call): (u64, Description),
        frame: Option<(MatchInfo, StepKey)>,
    ) {
        let text = format!(
            "{} is in {}, and got data from a different call{} of {}. Every rank must make the \
             same calls in the same order{}",
            self.context.oob.name(self.context.comm.rank),
            call.numbered(sequence),
            frame
                .map_or(", or a different count,".into(), |frame| format!(" {}", frame.0.sequence)),
            self.context.oob.name(peer),
            // A device says only that a message was not the one that was due.
            frame.map_or(". If they do, look for a wrong lag in the algorithm's plans", |_| "")
        );
        let keys = frame.filter(|frame| frame.0.sequence == sequence).map(|(label, expected)| {
            (StepKey::within(label.signature, call.signature()), expected)
        });
        let number = frame.map_or(sequence, |frame| frame.0.sequence.min(sequence));
        self.context.oob.send(peer, question(&self.context.comm, number));
        let failure = Failure { kind: ErrorKind::Mismatch, rank: peer, text };
        self.raise(failure, Question::Call(number, keys));
    }

    /// Ends the doubt if news or the time allows.
    pub(super) fn weigh_doubt(&mut self, now: Instant) {
        let Some(doubt) = &mut self.doubt else { return };
        let (peer, since) = (doubt.failure.rank, *doubt.since.get_or_insert(now));
        let limit = if let Question::Cause = doubt.question { DOUBT_LASTS } else { DISPUTE_LASTS };
        let (failure, question) = (doubt.failure.clone(), doubt.question);
        match question {
            Question::Ruling(judge) if self.watch.has_gone(judge) => self.accuse(failure),
            Question::Call(number, _) if self.compare_with_departed(peer, number) => {}
            Question::Cause | Question::Call(..) if self.watch.is_dead(peer) => {
                self.fail(self.watch.death(&*self.context.oob).unwrap_or(failure));
            }
            _ if now >= since + limit => self.fail(failure),
            _ => {}
        }
    }

    /// As [`Self::compare`], with what `peer` said of its calls as it left.
    pub(super) fn compare_with_departed(&mut self, peer: usize, number: u64) -> bool {
        self.compare(peer, number, self.watch.last_calls(peer).and_then(|calls| calls.get(number)))
    }

    /// Says whether `theirs`, a peer's call of this number, or its count or plan, differs from this
    /// rank's. If so the communicator is about to fail.
    pub(super) fn compare(
        &mut self,
        peer: usize,
        number: u64,
        theirs: Option<Description>,
    ) -> bool {
        let Some((mine, theirs)) = self.mailbox.diary.history.get(number).zip(theirs) else {
            return false;
        };
        let keys = match self.doubt.as_deref() {
            Some(Doubt { question: Question::Ruling(_), .. }) => return false,
            Some(Doubt { question: Question::Call(asked, keys), failure, .. }) => {
                keys.filter(|_| *asked == number && failure.rank == peer)
            }
            _ => None,
        };
        let (rank, name) = (self.context.comm.rank, |rank| self.context.oob.name(rank));
        let text = if mine != theirs {
            let mut calls = [(rank, mine), (peer, theirs)];
            calls.sort_by_key(|call| call.0);
            let [first, second] = calls.map(|(rank, call)| format!("{} called {call}", name(rank)));
            format!("call {number} differs between ranks: {first}, and {second}")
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
            let size = mine.element_size();
            format!(
                "the counts of call {number}, {mine}, differ between ranks: {} sends {} elements, \
                 and {} expects {}",
                name(peer),
                sent.bytes() / size,
                name(rank),
                expected.bytes() / size
            )
        } else {
            return false;
        };
        self.accuse(Failure { kind: ErrorKind::Mismatch, rank: peer, text });
        true
    }

    fn accuse(&mut self, failure: Failure) {
        match (0..self.context.comm.rank).find(|&rank| !self.watch.has_gone(rank)) {
            Some(judge) => {
                self.context.oob.send(judge, encode(&Letter::Accusation(failure.clone())));
                self.raise(failure, Question::Ruling(judge));
            }
            None => self.fail(self.mailbox.diary.rule(failure)),
        }
    }

    /// Leaves each peer what it needs to tell how its calls differ from this rank's last ones.
    pub(super) fn leave_last_calls(&self) {
        let letter = encode(&Letter::LastCalls(self.mailbox.diary.history.unconfirmed()));
        let peers = self.context.links.entries.iter().map(|route| route.peer);
        let peers =
            peers.filter(|&peer| peer != self.context.comm.rank && !self.watch.has_gone(peer));
        BTreeSet::from_iter(peers)
            .into_iter()
            .for_each(|peer| self.context.oob.send(peer, letter.clone()));
    }
}
