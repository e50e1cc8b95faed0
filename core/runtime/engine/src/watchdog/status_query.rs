//! Collects the status of every rank, once for all the ranks that want it.
//!
//! When one rank is late, all the others wait, and all want the same report at the same time. So
//! requests go up a binomial tree, where each rank merges its children's requests with its own.
//! Rank 0 asks every rank, and the report goes back down the tree. That is O(n) messages for n
//! ranks.
//!
//! A rank whose parent does not answer tries the next ancestor, and with none left asks every rank
//! itself. A silent rank has at most log n children, so it costs O(n log n) messages at worst.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use oxccl_link::LinkContext;
use oxccl_log::{QUERY_TIMEOUT, status_query_duration};

use crate::{
    flight_recorder::{FlightRecorder, RankStatus},
    messages::{EngineMsg, StatusQueryMessage as Message, status_request},
    report::{self, ReportPart},
};

#[derive(Default)]
enum QueryStage {
    #[default]
    Idle,
    /// The request has gone to an ancestor, and these parts of its report have come.
    Waiting { ancestor: usize, since: Instant, is_accepted: bool, parts: Vec<ReportPart> },
    /// Every rank has been asked, and these have answered.
    Collecting { since: Instant, statuses: BTreeMap<usize, RankStatus> },
}

#[derive(Default)]
pub(super) struct StatusQuery {
    stage: QueryStage,
    /// Messages that wait until the engine is next given the time.
    unread: Vec<(usize, Message)>,
    /// The ranks that want a report, this one included, each with the earliest that would do.
    requests: BTreeMap<usize, Instant>,
    /// The latest report, and when it was finished.
    latest: Option<(Instant, Vec<ReportPart>)>,
}

/// A rank's parent in the tree. They are a power of two apart, so in the communicator of the whole
/// job they have a control connection already.
fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|previous| rank & previous)
}

impl StatusQuery {
    pub(super) fn is_under_way(&self) -> bool {
        !(self.unread.is_empty() && self.requests.is_empty())
    }

    pub(super) fn note_message(&mut self, from: usize, message: Message, context: &LinkContext) {
        if matches!(message, Message::Request(_)) {
            context.send(from, &EngineMsg::StatusQuery(Message::Accepted));
        }
        self.unread.push((from, message));
    }

    pub(super) fn note_status(&mut self, rank: usize, status: RankStatus) {
        if let QueryStage::Collecting { statuses, .. } = &mut self.stage {
            statuses.insert(rank, status);
        }
    }

    /// The statuses in a report that was finished at `earliest` or later. If there is no such
    /// report yet, one is requested.
    pub(super) fn statuses(
        &mut self,
        earliest: Instant,
        context: &LinkContext,
    ) -> Option<BTreeMap<usize, RankStatus>> {
        let report = self.latest.as_ref().filter(|(finished, _)| *finished >= earliest);
        if report.is_none() {
            self.requests.insert(context.comm.rank, earliest);
        }
        report.map(|(_, parts)| report::unpack(parts, context.comm.hosts.len()))
    }

    /// Advances the query. `is_gone` says which ranks are not worth asking.
    pub(super) fn poll(
        &mut self,
        (context, recorder): (&LinkContext, &FlightRecorder),
        is_gone: &dyn Fn(usize) -> bool,
        now: Instant,
    ) {
        let me = context.comm.rank;
        let size = context.comm.hosts.len();
        for (from, message) in std::mem::take(&mut self.unread) {
            self.read(from, message, size, now);
        }

        // End the stage if its time is up, noting which rank's parent is to be tried next.
        let mut below = me;
        match &mut self.stage {
            QueryStage::Idle => {}
            QueryStage::Waiting { ancestor, since, is_accepted, .. } => {
                // The ancestor may itself have to skip every rank above it.
                let longest =
                    status_query_duration(size, size) + QUERY_TIMEOUT * (size.ilog2() + 2);
                let limit = if *is_accepted { longest } else { QUERY_TIMEOUT };
                if now >= *since + limit || is_gone(*ancestor) {
                    below = *ancestor;
                    self.stage = QueryStage::Idle;
                }
            }
            QueryStage::Collecting { since, statuses } => {
                statuses.insert(me, recorder.status(0));
                let is_unheard = |rank: &usize| !(is_gone(*rank) || statuses.contains_key(rank));
                let unheard = (0..size).filter(is_unheard).count();
                let limit = status_query_duration(size, unheard);
                if now >= *since + 3 * limit {
                    // This rank has been stopped meanwhile, so what it heard is stale.
                    self.stage = QueryStage::Idle;
                } else if unheard == 0 || now >= *since + limit {
                    self.latest = Some((now, report::pack(std::mem::take(statuses), size)));
                    self.stage = QueryStage::Idle;
                }
            }
        }

        // Serve the requests that the latest report is recent enough for.
        if let Some((finished, parts)) = &self.latest {
            let served = self.requests.extract_if(.., |_, earliest| *earliest <= *finished);
            for (rank, _) in served.filter(|(rank, _)| *rank != me) {
                for part in parts.iter().cloned() {
                    let age = now.saturating_duration_since(*finished);
                    context.send(rank, &EngineMsg::StatusQuery(Message::Report { age, part }));
                }
            }
        }

        // Pass the others up the tree as one request, or ask every rank.
        let (QueryStage::Idle, Some(&earliest)) = (&self.stage, self.requests.values().max())
        else {
            return;
        };
        let mut ancestors = std::iter::successors(parent(below), |&rank| parent(rank));
        self.stage = if let Some(ancestor) = ancestors.find(|&rank| !is_gone(rank)) {
            let age = now.saturating_duration_since(earliest);
            context.send(ancestor, &EngineMsg::StatusQuery(Message::Request(age)));
            QueryStage::Waiting { ancestor, since: now, is_accepted: false, parts: Vec::new() }
        } else {
            let others = (0..size).filter(|&rank| rank != me && !is_gone(rank));
            others.for_each(|rank| context.oob.send_once(rank, status_request(&context.comm, 0)));
            QueryStage::Collecting { since: now, statuses: BTreeMap::new() }
        };
    }

    fn read(&mut self, from: usize, message: Message, size: usize, now: Instant) {
        let ago = |age: Duration| now.checked_sub(age).unwrap_or(now);
        match (message, &mut self.stage) {
            (Message::Request(age), _) => _ = self.requests.insert(from, ago(age)),
            (Message::Accepted, QueryStage::Waiting { ancestor, is_accepted, .. }) => {
                *is_accepted |= from == *ancestor;
            }
            (Message::Report { age, part }, QueryStage::Waiting { ancestor, parts, .. })
                if from == *ancestor
                    && part.first_rank == parts.last().map_or(0, ReportPart::end) =>
            {
                let is_last = part.end() >= size;
                parts.push(part);
                if is_last {
                    self.latest = Some((ago(age), std::mem::take(parts)));
                    self.stage = QueryStage::Idle;
                }
            }
            _ => {}
        }
    }
}
