//! Finds out what every rank is doing, once for all the ranks that want to know.
//!
//! When one rank is late, all the others wait, and all want the same report at the same time. So
//! requests go up a binomial tree, where each rank merges its children's with its own. Rank 0 asks
//! every rank, and the report goes back down the tree. That is O(n) messages for n ranks.
//!
//! A rank whose parent does not answer tries the next ancestor, and with none left asks every rank
//! itself. A silent rank has at most log n children, so it costs O(n log n) messages at worst.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use oxccl_link::LinkContext;
use oxccl_log::{TIME_TO_ANSWER, roll_call_lasts};

use crate::{
    diary::{Account, Diary},
    letter::{Letter, RollCallMessage as Message, question},
    report::{self, Part},
};

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// The request has gone to an ancestor, and these parts of its report have come.
    Waiting { ancestor: usize, since: Instant, is_accepted: bool, parts: Vec<Part> },
    /// Every rank has been asked, and these have answered.
    Collecting { since: Instant, accounts: BTreeMap<usize, Account> },
}

#[derive(Default)]
pub(super) struct RollCall {
    stage: Stage,
    /// Messages that wait for the engine to be given the time.
    unread: Vec<(usize, Message)>,
    /// The ranks that want a report, this one included, each with the earliest that would do.
    requests: BTreeMap<usize, Instant>,
    /// The latest report, and when it was finished.
    latest: Option<(Instant, Vec<Part>)>,
}

/// A rank's parent in the tree. They are a power of two apart, so in the communicator of the whole
/// job they have a control connection already.
fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|previous| rank & previous)
}

impl RollCall {
    pub(super) fn is_under_way(&self) -> bool {
        !(self.unread.is_empty() && self.requests.is_empty())
    }

    pub(super) fn note_message(&mut self, from: usize, message: Message, context: &LinkContext) {
        if matches!(message, Message::Request(_)) {
            context.send(from, &Letter::RollCall(Message::Accepted));
        }
        self.unread.push((from, message));
    }

    pub(super) fn note_account(&mut self, rank: usize, account: Account) {
        if let Stage::Collecting { accounts, .. } = &mut self.stage {
            accounts.insert(rank, account);
        }
    }

    /// The accounts in a report that was finished at `earliest` or later. If there is no such
    /// report yet, one is requested.
    pub(super) fn accounts(
        &mut self,
        earliest: Instant,
        context: &LinkContext,
    ) -> Option<BTreeMap<usize, Account>> {
        let report = self.latest.as_ref().filter(|(finished, _)| *finished >= earliest);
        if report.is_none() {
            self.requests.insert(context.comm.rank, earliest);
        }
        report.map(|(_, parts)| report::unpack(parts, context.comm.hosts.len()))
    }

    /// Moves the roll call along. `has_gone` says which ranks are not worth asking.
    pub(super) fn tend(
        &mut self,
        (context, diary): (&LinkContext, &Diary),
        has_gone: &dyn Fn(usize) -> bool,
        now: Instant,
    ) {
        let (me, size) = (context.comm.rank, context.comm.hosts.len());
        for (from, message) in std::mem::take(&mut self.unread) {
            self.read(from, message, size, now);
        }

        // End the stage if its time is up, noting which rank's parent is to be tried next.
        let mut below = me;
        match &mut self.stage {
            Stage::Idle => {}
            Stage::Waiting { ancestor, since, is_accepted, .. } => {
                // The ancestor may itself have to pass over every rank above it.
                let longest = roll_call_lasts(size, size) + TIME_TO_ANSWER * (size.ilog2() + 2);
                let patience = if *is_accepted { longest } else { TIME_TO_ANSWER };
                if now >= *since + patience || has_gone(*ancestor) {
                    below = *ancestor;
                    self.stage = Stage::Idle;
                }
            }
            Stage::Collecting { since, accounts } => {
                accounts.insert(me, diary.account(0));
                let is_unheard = |rank: &usize| !(has_gone(*rank) || accounts.contains_key(rank));
                let unheard = (0..size).filter(is_unheard).count();
                let patience = roll_call_lasts(size, unheard);
                if now >= *since + 3 * patience {
                    // This rank has been stopped meanwhile, so what it heard is stale.
                    self.stage = Stage::Idle;
                } else if unheard == 0 || now >= *since + patience {
                    self.latest = Some((now, report::pack(std::mem::take(accounts), size)));
                    self.stage = Stage::Idle;
                }
            }
        }

        // Serve the requests that the latest report is recent enough for.
        if let Some((finished, parts)) = &self.latest {
            let served = self.requests.extract_if(.., |_, earliest| *earliest <= *finished);
            for (rank, _) in served.filter(|(rank, _)| *rank != me) {
                for part in parts.iter().cloned() {
                    let age = now.saturating_duration_since(*finished);
                    context.send(rank, &Letter::RollCall(Message::Report { age, part }));
                }
            }
        }

        // Pass the others up the tree as one request, or ask every rank.
        let (Stage::Idle, Some(&earliest)) = (&self.stage, self.requests.values().max()) else {
            return;
        };
        let mut ancestors = std::iter::successors(parent(below), |&rank| parent(rank));
        self.stage = if let Some(ancestor) = ancestors.find(|&rank| !has_gone(rank)) {
            let age = now.saturating_duration_since(earliest);
            context.send(ancestor, &Letter::RollCall(Message::Request(age)));
            Stage::Waiting { ancestor, since: now, is_accepted: false, parts: Vec::new() }
        } else {
            let others = (0..size).filter(|&rank| rank != me && !has_gone(rank));
            others.for_each(|rank| context.oob.send_once(rank, question(&context.comm, 0)));
            Stage::Collecting { since: now, accounts: BTreeMap::new() }
        };
    }

    fn read(&mut self, from: usize, message: Message, size: usize, now: Instant) {
        let ago = |age: Duration| now.checked_sub(age).unwrap_or(now);
        match (message, &mut self.stage) {
            (Message::Request(age), _) => _ = self.requests.insert(from, ago(age)),
            (Message::Accepted, Stage::Waiting { ancestor, is_accepted, .. }) => {
                *is_accepted |= from == *ancestor;
            }
            (Message::Report { age, part }, Stage::Waiting { ancestor, parts, .. })
                if from == *ancestor && part.first_rank == parts.last().map_or(0, Part::end) =>
            {
                let is_last = part.end() >= size;
                parts.push(part);
                if is_last {
                    self.latest = Some((ago(age), std::mem::take(parts)));
                    self.stage = Stage::Idle;
                }
            }
            _ => {}
        }
    }
}
