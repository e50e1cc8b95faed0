//! Decides when a wait has become a failure, and which rank is at fault.
//!
//! A wait that makes no progress goes through three stages. After half a second, the watchdog asks
//! the awaited peers for their calls, which reveals a mismatch. Later it collects the status of
//! every rank and warns. At the timeout it fails. A peer that has died or left fails the wait
//! sooner.

mod blame;

mod status_query;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use oxccl_link::{ClassCounts, Link, LinkContext, OobChannel};
use oxccl_log::QUERY_TIMEOUT;

use self::{blame::stalled_link, status_query::StatusQuery};
use crate::{
    CommError, ErrorKind,
    flight_recorder::{FlightRecorder, RankStatus, WaitKey, Waiting},
    history::RecentCalls,
    messages::{StatusQueryMessage, status_request},
};

#[cfg(any(fuzzing, test))]
pub use self::blame::fuzz_status;

/// How long a wait lasts before the peers are asked what they are doing, and between later checks.
const ASK_AFTER: Duration = Duration::from_millis(500);

/// How long the frames that a peer sent before it left are given to arrive.
const DEPARTURE_GRACE: Duration = Duration::from_millis(100);

/// How long a wait for living ranks may last once any rank is dead. It lets a call finish when a
/// rank that has done its part exits without a goodbye.
const DEATH_GRACE: Duration = Duration::from_millis(500);

/// The most time that a wait counts between two checks. A rank that was itself stopped, alone or
/// with its whole job, must not blame others for that time.
const MAX_GAP: Duration = Duration::from_secs(1);

/// The most peers that one wait asks at a time.
const MAX_PEERS_ASKED: usize = 8;

/// How long a wait has made no progress.
#[derive(Debug, Default)]
pub(crate) struct Stall {
    progress_count: u64,
    seen: Option<Instant>,
    pub(crate) lasted: Duration,
    asked: Duration,
    /// The peers that have been asked, each with how long the wait had lasted by then.
    asked_peers: Vec<(usize, Duration)>,
    /// While the wait needs a status report, the earliest time of a report that would do.
    report_from: Option<Instant>,
    has_warned: bool,
}

/// Under a short timeout a wait is checked more often, so that peers learn in time whom it is for.
fn ask_after(timeout: Option<Duration>) -> Duration {
    timeout.map_or(ASK_AFTER, |timeout| ASK_AFTER.min(timeout / 16))
}

impl Stall {
    fn should_ask(&self, timeout: Option<Duration>) -> bool {
        self.lasted >= self.asked + ask_after(timeout)
    }
}

/// A call that has made no progress.
pub(crate) struct StalledWait<'a> {
    pub(crate) waiter: WaitKey,
    pub(crate) stall: &'a mut Stall,
    /// Whether the wait has a deadline. A posted send or receive has none until a caller waits for
    /// it.
    pub(crate) is_awaited: bool,
    /// The call, as messages name it.
    pub(crate) what: String,
    /// The number of the call, if it is a collective.
    pub(crate) sequence: Option<u64>,
    /// The links that it waits on, each with whether it waits to receive.
    pub(crate) links: Vec<(usize, bool)>,
}

/// The search for the next rank round the ring that is in the same collective. If every waiting
/// rank compares its call with that rank's, any two calls that differ are found, whoever else is
/// late.
struct Search {
    sequence: u64,
    /// The rank that was asked last, unless the search is over.
    asked: Option<usize>,
}

/// What this rank knows of the other ranks' health.
#[derive(Default)]
pub(crate) struct Watchdog {
    /// The ranks that have left or died, each with when the engine first saw the clock after that.
    gone: BTreeMap<usize, Option<Instant>>,
    /// The deaths in the order reported, each with how it is known.
    deaths: Vec<(usize, String)>,
    /// Ranks that are being destroyed, and all that they sent over networks.
    closing: BTreeMap<usize, ClassCounts>,
    last_calls: BTreeMap<usize, RecentCalls>,
    /// Ranks whose last status was that they had not made the communicator.
    yet_to_make: BTreeSet<usize>,
    status_query: Option<Box<StatusQuery>>,
    search: Option<Search>,
    /// The waits that are in the flight recorder.
    recorded: BTreeSet<WaitKey>,
}

impl Watchdog {
    pub(crate) fn note_gone(&mut self, rank: usize, death: Option<String>) {
        self.gone.entry(rank).or_default();
        if let Some(how) = death.filter(|_| !self.is_dead(rank)) {
            self.deaths.push((rank, how));
        }
    }

    pub(crate) fn note_closing(&mut self, rank: usize, counts: ClassCounts) {
        self.closing.insert(rank, counts);
    }

    pub(crate) fn note_last_calls(&mut self, rank: usize, calls: RecentCalls) {
        self.last_calls.insert(rank, calls);
    }

    pub(crate) fn note_status(
        &mut self,
        rank: usize,
        mut status: RankStatus,
        context: &LinkContext,
    ) {
        let is_awaited =
            |search: &&mut Search| search.asked == Some(rank) && search.sequence == status.asked;
        match self.search.as_mut().filter(is_awaited) {
            Some(search) if status.latest >= search.sequence => search.asked = None,
            Some(_) => self.ask_next_rank(context),
            None => {}
        }
        if let Some(wait) = &mut status.wait {
            wait.ranks.retain(|&rank| rank < context.comm.hosts.len());
        }
        match status.is_made {
            true => self.yet_to_make.remove(&rank),
            false => self.yet_to_make.insert(rank),
        };
        if let Some(status_query) = &mut self.status_query {
            status_query.note_status(rank, status);
        }
    }

    pub(crate) fn note_status_query(
        &mut self,
        from: usize,
        message: StatusQueryMessage,
        context: &LinkContext,
    ) {
        self.status_query.get_or_insert_default().note_message(from, message, context);
    }

    #[inline]
    pub(crate) fn has_status_query(&self) -> bool {
        self.status_query.as_ref().is_some_and(|status_query| status_query.is_under_way())
    }

    pub(crate) fn poll_status_query(
        &mut self,
        context: &LinkContext,
        recorder: &FlightRecorder,
        now: Instant,
    ) {
        if let Some(status_query) = self.status_query.as_mut().filter(|it| it.is_under_way()) {
            status_query.poll((context, recorder), &|rank| self.gone.contains_key(&rank), now);
        }
    }

    /// How long the engine may sleep while a call waits, and still keep the deadlines here.
    pub(crate) fn longest_sleep(&self, timeout: Option<Duration>) -> Duration {
        let is_urgent = self.has_status_query() || !self.gone.is_empty();
        ask_after(timeout).min(if is_urgent { DEPARTURE_GRACE } else { ASK_AFTER })
    }

    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.gone.contains_key(&rank)
    }

    pub(crate) fn is_dead(&self, rank: usize) -> bool {
        self.deaths.iter().any(|death| death.0 == rank)
    }

    pub(crate) fn last_calls(&self, rank: usize) -> Option<&RecentCalls> {
        self.last_calls.get(&rank)
    }

    /// Whether `rank` will receive nothing more.
    pub(crate) fn has_stopped_receiving(&self, rank: usize) -> bool {
        self.is_gone(rank) || self.closing.contains_key(&rank)
    }

    /// Removes a wait from the flight recorder, if it is there.
    #[inline]
    pub(crate) fn end_wait(&mut self, waiter: WaitKey, recorder: &FlightRecorder) {
        if !self.recorded.is_empty() && self.recorded.remove(&waiter) {
            recorder.end_wait(waiter);
        }
    }

    /// Counts the time since `progress_count` last changed, and returns whether the wait has lasted
    /// long enough to need [`Self::check_stall`]. Shorter waits cost no allocation.
    pub(crate) fn is_due(
        &mut self,
        (waiter, stall, progress_count): (WaitKey, &mut Stall, u64),
        timeout: Option<Duration>,
        recorder: &FlightRecorder,
        now: Instant,
    ) -> bool {
        if stall.progress_count != progress_count || stall.seen.is_none() {
            *stall = Stall { progress_count, ..Stall::default() };
            self.end_wait(waiter, recorder);
        }
        let seen = stall.seen.unwrap_or(now);
        stall.lasted += now.saturating_duration_since(seen).min(MAX_GAP);
        stall.seen = Some(now.max(seen));
        let departures = !(self.gone.is_empty() && self.closing.is_empty());
        stall.should_ask(timeout)
            || stall.report_from.is_some()
            || timeout.is_some_and(|timeout| stall.lasted >= timeout)
            || departures && stall.lasted >= DEPARTURE_GRACE
    }

    /// The error to report if any rank is dead. The first death may be the cause of the others.
    pub(crate) fn death(&self, oob: &dyn OobChannel) -> Option<CommError> {
        let ((rank, how), later) = self.deaths.split_first()?;
        let mut text = format!("{} died: {how}. Check its stderr for the cause", oob.name(*rank));
        if !later.is_empty() {
            let later = oxccl_log::ranks(BTreeSet::from_iter(later.iter().map(|death| death.0)));
            text += &format!(". After it, {later} died too");
        }
        Some(CommError { kind: ErrorKind::PeerGone, rank: *rank, text })
    }

    /// Records the time of the first death, if it has just been reported.
    pub(crate) fn timestamp_death(&mut self, now: Instant) {
        if let Some(heard) = self.deaths.first().and_then(|death| self.gone.get_mut(&death.0)) {
            heard.get_or_insert(now);
        }
    }

    /// Whether a death has been known for as long as it lets any call wait.
    pub(crate) fn death_grace_expired(&self, now: Instant) -> bool {
        let heard = self.deaths.first().and_then(|death| *self.gone.get(&death.0)?);
        heard.is_some_and(|heard| now >= heard + DEATH_GRACE)
    }

    /// Fails a wait that cannot end or has lasted too long, and asks its peers what they are doing.
    pub(crate) fn check_stall(
        &mut self,
        wait: StalledWait<'_>,
        context: &mut LinkContext,
        recorder: &FlightRecorder,
        now: Instant,
    ) -> Result<(), CommError> {
        self.check_departures(&wait, context, now)?;
        let peers = wait.links.iter().map(|&(link, _)| context.links.entries[link].peer);
        let peers = Vec::from_iter(BTreeSet::from_iter(peers));
        let lasted = wait.stall.lasted;
        let timeout = context.comm.timeout;
        if wait.stall.should_ask(timeout) {
            wait.stall.asked = lasted;
            self.ask(wait.stall, &peers, wait.sequence, context);
            if wait.is_awaited {
                let call = wait.what.clone();
                let seconds = lasted.as_secs_f64();
                let stalled_link = stalled_link(&wait.links, context).map(|found| found.text);
                let waiting = Waiting { call, seconds, ranks: peers.clone(), stalled_link };
                recorder.note_wait(wait.waiter, wait.sequence, waiting);
                self.recorded.insert(wait.waiter);
            }
        }
        if wait.is_awaited {
            self.check_lateness(wait, &peers, (context, recorder), now)
        } else {
            Ok(())
        }
    }

    /// Fails a wait for a peer that has left, and any wait that outlasts a death's grace period.
    fn check_departures(
        &mut self,
        wait: &StalledWait<'_>,
        context: &mut LinkContext,
        now: Instant,
    ) -> Result<(), CommError> {
        let lasted = wait.stall.lasted;
        let mut known_for = |rank: usize| {
            let heard = *self.gone.get_mut(&rank)?.get_or_insert(now);
            Some(now.saturating_duration_since(heard).min(lasted))
        };
        let mut absent = None;
        for &(index, receives) in &wait.links {
            let entry = &context.links.entries[index];
            let peer = entry.peer;
            let class = entry.class as usize;
            // A closing peer's counts do not cover the frames on a shared link.
            let is_private = !matches!(entry.link, Link::Shared(_));
            let received = context.links.class_counts(peer).received[class];
            let has_nothing_more =
                |counts: &ClassCounts| !receives || is_private && received >= counts.sent[class];
            if known_for(peer) >= Some(DEPARTURE_GRACE)
                || lasted >= ASK_AFTER && self.closing.get(&peer).is_some_and(has_nothing_more)
            {
                absent.get_or_insert((peer, index));
            }
        }
        let since_death = self.deaths.first().and_then(|death| known_for(death.0));
        // A rank that left after a death most likely left because of it.
        if absent.is_some() || since_death >= Some(DEATH_GRACE) {
            self.death(&*context.oob).map_or(Ok(()), Err)?;
        }
        let Some((rank, index)) = absent else { return Ok(()) };
        // The peer may have sent its last frame on a link that then failed.
        if let Some(why) = context.links.shared_failure(index) {
            let [me, peer] = [context.comm.rank, rank].map(|rank| context.oob.name(rank));
            let text =
                format!("{peer} has left, and there was no working link from it to {me}: {why}");
            return Err(CommError { kind: ErrorKind::Transport, rank, text });
        }
        let text = format!(
            "{} has left the communicator, while {} waits for it in {}. Every rank must make the \
             same calls before it drops the communicator or exits",
            context.oob.name(rank),
            context.oob.name(context.comm.rank),
            wait.what
        );
        Err(CommError { kind: ErrorKind::PeerGone, rank, text })
    }

    /// Warns about a long wait, or fails it at the timeout, naming the ranks that block it.
    fn check_lateness(
        &mut self,
        StalledWait { stall, what, sequence, links, .. }: StalledWait<'_>,
        peers: &[usize],
        (context, recorder): (&mut LinkContext, &FlightRecorder),
        now: Instant,
    ) -> Result<(), CommError> {
        let me = context.comm.rank;
        let timeout = context.comm.timeout;
        let expired = timeout.filter(|&timeout| stall.lasted >= timeout);
        let warning = Some(oxccl_log::warn_after(timeout)).filter(|_| !stall.has_warned);
        let Some(limit) = expired.or(warning.filter(|&after| stall.lasted >= after)) else {
            stall.report_from = None;
            return Ok(());
        };

        // Ranks that stall some time apart can share a report, if it is from well within this wait.
        // The report behind an error must be newer, so that it does not blame a rank that has since
        // arrived.
        let age = if expired.is_some() { QUERY_TIMEOUT.min(limit / 4) } else { limit / 4 };
        let earliest = *stall.report_from.get_or_insert(now.checked_sub(age).unwrap_or(now));
        let statuses = self.status_query.get_or_insert_default().statuses(earliest, context);
        let Some(statuses) = statuses else {
            self.poll_status_query(context, recorder, now);
            return Ok(());
        };
        stall.report_from = None;

        let others = (0..context.comm.hosts.len()).filter(|&rank| rank != me);
        let present = Vec::from_iter(others.filter(|&rank| !self.is_gone(rank)));
        let of_link = blame::find_link(&statuses, stalled_link(&links, context));
        let is_link = of_link.is_some();
        let blame::Finding { rank, text } =
            of_link.unwrap_or_else(|| blame::find(&statuses, &present, peers, sequence, context));
        let name = context.oob.name(me);
        let text = format!("{name} made no progress for {limit:?} in {what}, waiting for {text}");
        if expired.is_some() && is_link {
            return Err(CommError { kind: ErrorKind::Transport, rank, text });
        }
        if expired.is_some() {
            let source = match context.comm.timeout_is_overridden {
                true => "the timeout that the program set",
                false => "OXCCL_TIMEOUT",
            };
            let text = format!("{text}. If that is only slowness, raise {source}");
            return Err(CommError { kind: ErrorKind::Timeout, rank, text });
        }
        stall.has_warned = true;
        (context.comm.transports.warn)(&format!("{text}. `oxccl status` shows every rank"));
        Ok(())
    }

    /// Asks each peer once in a wait, since a peer that has not arrived answers again when it does.
    /// Only a peer that has yet to make the communicator is asked again, as it may never make it.
    fn ask(
        &mut self,
        stall: &mut Stall,
        peers: &[usize],
        sequence: Option<u64>,
        context: &LinkContext,
    ) {
        let me = context.comm.rank;
        let is_stale = |&(peer, at): &(usize, Duration)| {
            self.yet_to_make.contains(&peer) && stall.lasted >= at + at / 4
        };
        stall.asked_peers.retain(|asked| !is_stale(asked));
        for &peer in peers.iter().filter(|&&peer| peer != me).take(MAX_PEERS_ASKED) {
            if stall.asked_peers.iter().all(|asked| asked.0 != peer) {
                stall.asked_peers.push((peer, stall.lasted));
                context.oob.send(peer, status_request(&context.comm, sequence.unwrap_or(0)));
            }
        }
        if let Some(sequence) = sequence {
            self.search.take_if(|search| search.sequence != sequence);
            self.search.get_or_insert(Search { sequence, asked: Some(me) });
            self.ask_next_rank(context);
        }
    }

    /// Asks the next rank, skipping a rank that has not arrived or has not answered.
    fn ask_next_rank(&mut self, context: &LinkContext) {
        let Some(Search { sequence, asked }) = &mut self.search else { return };
        let me = context.comm.rank;
        let size = context.comm.hosts.len();
        let Some(last) = *asked else { return };
        let mut ring = (1..size).map(|step| (last + step) % size).take_while(|&rank| rank != me);
        *asked = ring.find(|rank| !self.gone.contains_key(rank));
        asked
            .inspect(|&rank| context.oob.send_once(rank, status_request(&context.comm, *sequence)));
    }
}
