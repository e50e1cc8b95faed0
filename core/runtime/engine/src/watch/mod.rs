//! Decides when a wait has become a failure, and whose.

mod blame;

mod roll_call;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use oxccl_link::{ClassCounts, Link, LinkContext, OobChannel};
use oxccl_log::TIME_TO_ANSWER;

use self::roll_call::RollCall;
use crate::{
    ErrorKind, Failure,
    diary::{Account, Diary, Waiter, Waiting},
    history::Extract,
    letter::{RollCallMessage, question},
};

#[cfg(any(fuzzing, test))]
pub use self::blame::fuzz_account;

/// How long a wait lasts before the peers are asked what they are doing, and between later looks.
const ASK_AFTER: Duration = Duration::from_millis(500);

/// How long what a peer sent before it went is given to arrive.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// How long a wait for living ranks may last once any rank is dead. It spares a call that only
/// needs to finish, when a rank that has done its part exits without a goodbye.
const AFTER_A_DEATH: Duration = Duration::from_millis(500);

/// The most that a wait counts between two looks at it. A rank that was itself stopped, alone or
/// with its whole job, must not blame others for that time.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// The most peers that one wait asks at a time.
const PEERS_ASKED: usize = 8;

/// How long something has made no progress.
#[derive(Debug, Default)]
pub(crate) struct Stall {
    moves: u64,
    seen: Option<Instant>,
    lasted: Duration,
    asked: Duration,
    /// The peers that have been asked, each with how long the wait had lasted by then.
    asked_peers: Vec<(usize, Duration)>,
    /// While it waits for a roll call, the earliest whose report would do.
    report_from: Option<Instant>,
    has_warned: bool,
}

/// Under a short timeout a wait is looked at more often, so that peers know in time whom it is for.
fn ask_after(timeout: Option<Duration>) -> Duration {
    timeout.map_or(ASK_AFTER, |timeout| ASK_AFTER.min(timeout / 16))
}

impl Stall {
    fn should_ask(&self, timeout: Option<Duration>) -> bool {
        self.lasted >= self.asked + ask_after(timeout)
    }
}

/// A call that has made no progress.
pub(crate) struct Wait<'a> {
    pub(crate) waiter: Waiter,
    pub(crate) stall: &'a mut Stall,
    /// Whether it has a deadline. A posted send or receive has none until a caller waits for it.
    pub(crate) is_awaited: bool,
    /// The call, as messages name it.
    pub(crate) what: String,
    /// The number of the call, if it is a collective.
    pub(crate) sequence: Option<u64>,
    /// The links that it waits on, each with whether it waits to receive.
    pub(crate) links: Vec<(usize, bool)>,
}

/// The search for the next rank that is in a collective too. If every rank that waits compares its
/// call with that one's, any two that differ are found out, whoever else is late.
struct Search {
    sequence: u64,
    /// The rank that was asked last, unless the search is over.
    asked: Option<usize>,
}

/// What is known of the other ranks.
#[derive(Default)]
pub(crate) struct Watch {
    /// Each with when the engine first had the time after hearing of it.
    gone: BTreeMap<usize, Option<Instant>>,
    /// In the order heard, each with how it is known.
    deaths: Vec<(usize, String)>,
    /// Ranks that are being destroyed, and all that they sent over networks.
    closing: BTreeMap<usize, ClassCounts>,
    last_calls: BTreeMap<usize, Extract>,
    /// Ranks whose last word was that they had not made the communicator.
    yet_to_make: BTreeSet<usize>,
    roll_call: Option<Box<RollCall>>,
    search: Option<Search>,
    /// The waits that are in the diary.
    noted: BTreeSet<Waiter>,
}

impl Watch {
    pub(crate) fn note_gone(&mut self, rank: usize, death: Option<String>) {
        self.gone.entry(rank).or_default();
        if let Some(how) = death.filter(|_| !self.is_dead(rank)) {
            self.deaths.push((rank, how));
        }
    }

    pub(crate) fn note_closing(&mut self, rank: usize, tally: ClassCounts) {
        self.closing.insert(rank, tally);
    }

    pub(crate) fn note_last_calls(&mut self, rank: usize, calls: Extract) {
        self.last_calls.insert(rank, calls);
    }

    pub(crate) fn note_account(
        &mut self,
        rank: usize,
        mut account: Account,
        context: &LinkContext,
    ) {
        let is_awaited =
            |search: &&mut Search| search.asked == Some(rank) && search.sequence == account.asked;
        match self.search.as_mut().filter(is_awaited) {
            Some(search) if account.latest >= search.sequence => search.asked = None,
            Some(_) => self.search_on(context),
            None => {}
        }
        if let Some(wait) = &mut account.wait {
            wait.ranks.retain(|&rank| rank < context.comm.hosts.len());
        }
        match account.is_made {
            true => self.yet_to_make.remove(&rank),
            false => self.yet_to_make.insert(rank),
        };
        if let Some(roll_call) = &mut self.roll_call {
            roll_call.note_account(rank, account);
        }
    }

    pub(crate) fn note_roll_call(
        &mut self,
        from: usize,
        message: RollCallMessage,
        context: &LinkContext,
    ) {
        self.roll_call.get_or_insert_default().note_message(from, message, context);
    }

    #[inline]
    pub(crate) fn is_calling_roll(&self) -> bool {
        self.roll_call.as_ref().is_some_and(|roll_call| roll_call.is_under_way())
    }

    pub(crate) fn tend_roll_call(&mut self, context: &LinkContext, diary: &Diary, now: Instant) {
        if let Some(roll_call) = self.roll_call.as_mut().filter(|it| it.is_under_way()) {
            roll_call.tend((context, diary), &|rank| self.gone.contains_key(&rank), now);
        }
    }

    /// How long the engine may go untended while a call waits, and still keep the deadlines here.
    pub(crate) fn longest_sleep(&self, timeout: Option<Duration>) -> Duration {
        let is_urgent = self.is_calling_roll() || !self.gone.is_empty();
        ask_after(timeout).min(if is_urgent { LAST_WORDS } else { ASK_AFTER })
    }

    pub(crate) fn has_gone(&self, rank: usize) -> bool {
        self.gone.contains_key(&rank)
    }

    pub(crate) fn is_dead(&self, rank: usize) -> bool {
        self.deaths.iter().any(|death| death.0 == rank)
    }

    pub(crate) fn last_calls(&self, rank: usize) -> Option<&Extract> {
        self.last_calls.get(&rank)
    }

    /// Whether `rank` will receive nothing more.
    pub(crate) fn has_stopped_receiving(&self, rank: usize) -> bool {
        self.has_gone(rank) || self.closing.contains_key(&rank)
    }

    /// Takes a wait out of the diary, if it is there.
    #[inline]
    pub(crate) fn end_wait(&mut self, waiter: Waiter, diary: &Diary) {
        if !self.noted.is_empty() && self.noted.remove(&waiter) {
            diary.end_wait(waiter);
        }
    }

    /// Counts the time since `moves` last changed, and says whether a wait that has lasted so long
    /// needs judging. Shorter ones cost no allocation.
    pub(crate) fn is_due(
        &mut self,
        (waiter, stall, moves): (Waiter, &mut Stall, u64),
        timeout: Option<Duration>,
        diary: &Diary,
        now: Instant,
    ) -> bool {
        if stall.moves != moves || stall.seen.is_none() {
            *stall = Stall { moves, ..Stall::default() };
            self.end_wait(waiter, diary);
        }
        let seen = stall.seen.unwrap_or(now);
        stall.lasted += now.saturating_duration_since(seen).min(LONGEST_GAP);
        stall.seen = Some(now.max(seen));
        let departures = !(self.gone.is_empty() && self.closing.is_empty());
        stall.should_ask(timeout)
            || stall.report_from.is_some()
            || timeout.is_some_and(|timeout| stall.lasted >= timeout)
            || departures && stall.lasted >= LAST_WORDS
    }

    /// The failure to report if any rank is dead. The first may be why the others are.
    pub(crate) fn death(&self, courier: &dyn OobChannel) -> Option<Failure> {
        let ((rank, how), later) = self.deaths.split_first()?;
        let mut text = format!("{} died: {how}. Its own output may say why", courier.name(*rank));
        if !later.is_empty() {
            let later = oxccl_log::ranks(BTreeSet::from_iter(later.iter().map(|death| death.0)));
            text += &format!(". After it, {later} ended too");
        }
        Some(Failure { kind: ErrorKind::PeerGone, rank: *rank, text })
    }

    /// Notes when the first death was heard of, if it has just been.
    pub(crate) fn date_death(&mut self, now: Instant) {
        if let Some(heard) = self.deaths.first().and_then(|death| self.gone.get_mut(&death.0)) {
            heard.get_or_insert(now);
        }
    }

    /// Whether a death has been known for as long as it lets any call wait.
    pub(crate) fn has_mourned(&self, now: Instant) -> bool {
        let heard = self.deaths.first().and_then(|death| *self.gone.get(&death.0)?);
        heard.is_some_and(|heard| now >= heard + AFTER_A_DEATH)
    }

    /// Fails a wait that cannot end, or has gone on too long, and asks its peers what they do.
    pub(crate) fn judge(
        &mut self,
        wait: Wait<'_>,
        context: &mut LinkContext,
        diary: &Diary,
        now: Instant,
    ) -> Result<(), Failure> {
        self.judge_departures(&wait, context, now)?;
        let peers = wait.links.iter().map(|&(link, _)| context.links.entries[link].peer);
        let peers = Vec::from_iter(BTreeSet::from_iter(peers));
        let (lasted, timeout) = (wait.stall.lasted, context.comm.timeout);
        if wait.stall.should_ask(timeout) {
            wait.stall.asked = lasted;
            self.ask(wait.stall, &peers, wait.sequence, context);
            if wait.is_awaited {
                let (call, seconds) = (wait.what.clone(), lasted.as_secs_f64());
                let waiting = Waiting { call, seconds, ranks: peers.clone() };
                diary.note_wait(wait.waiter, wait.sequence, waiting);
                self.noted.insert(wait.waiter);
            }
        }
        if wait.is_awaited {
            self.judge_lateness(wait, &peers, (context, diary), now)
        } else {
            Ok(())
        }
    }

    fn judge_departures(
        &mut self,
        wait: &Wait<'_>,
        context: &mut LinkContext,
        now: Instant,
    ) -> Result<(), Failure> {
        let lasted = wait.stall.lasted;
        let mut known_for = |rank: usize| {
            let heard = *self.gone.get_mut(&rank)?.get_or_insert(now);
            Some(now.saturating_duration_since(heard).min(lasted))
        };
        let mut absent = None;
        for &(index, receives) in &wait.links {
            let route = &context.links.entries[index];
            let (peer, lane) = (route.peer, route.class as usize);
            // A tally says nothing of the frames on a shared link.
            let is_private = !matches!(route.link, Link::Shared(_));
            let received = context.links.class_counts(peer).received[lane];
            let is_spent =
                |tally: &ClassCounts| !receives || is_private && received >= tally.sent[lane];
            if known_for(peer) >= Some(LAST_WORDS)
                || lasted >= ASK_AFTER && self.closing.get(&peer).is_some_and(is_spent)
            {
                absent.get_or_insert(peer);
            }
        }
        let mourned = self.deaths.first().and_then(|death| known_for(death.0));
        // A rank that left after a death most likely left because of it.
        if absent.is_some() || mourned >= Some(AFTER_A_DEATH) {
            self.death(&*context.oob).map_or(Ok(()), Err)?;
        }
        let Some(rank) = absent else { return Ok(()) };
        let text = format!(
            "{} has left the communicator, while {} waits for it in {}. Every rank must make the \
             same calls before it drops the communicator or exits",
            context.oob.name(rank),
            context.oob.name(context.comm.rank),
            wait.what
        );
        Err(Failure { kind: ErrorKind::PeerGone, rank, text })
    }

    fn judge_lateness(
        &mut self,
        Wait { stall, what, sequence, .. }: Wait<'_>,
        peers: &[usize],
        (context, diary): (&LinkContext, &Diary),
        now: Instant,
    ) -> Result<(), Failure> {
        let (me, timeout) = (context.comm.rank, context.comm.timeout);
        let expired = timeout.filter(|&timeout| stall.lasted >= timeout);
        let warning = Some(oxccl_log::warn_after(timeout)).filter(|_| !stall.has_warned);
        let Some(limit) = expired.or(warning.filter(|&after| stall.lasted >= after)) else {
            stall.report_from = None;
            return Ok(());
        };

        // Ranks that stall some time apart can share a report, if it is from well within this wait.
        // The report behind an error must be newer, so that it does not blame a rank that has come.
        let age = if expired.is_some() { TIME_TO_ANSWER.min(limit / 4) } else { limit / 4 };
        let earliest = *stall.report_from.get_or_insert(now.checked_sub(age).unwrap_or(now));
        let accounts = self.roll_call.get_or_insert_default().accounts(earliest, context);
        let Some(accounts) = accounts else {
            self.tend_roll_call(context, diary, now);
            return Ok(());
        };
        stall.report_from = None;

        let others = (0..context.comm.hosts.len()).filter(|&rank| rank != me);
        let present = Vec::from_iter(others.filter(|&rank| !self.has_gone(rank)));
        let blame::Finding { rank, text } =
            blame::finding(&accounts, &present, peers, sequence, context);
        let name = context.oob.name(me);
        let text = format!("{name} made no progress for {limit:?} in {what}, waiting for {text}");
        if expired.is_some() {
            let text = format!("{text}. If that is only slowness, raise OXCCL_TIMEOUT");
            return Err(Failure { kind: ErrorKind::Timeout, rank, text });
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
        for &peer in peers.iter().filter(|&&peer| peer != me).take(PEERS_ASKED) {
            if stall.asked_peers.iter().all(|asked| asked.0 != peer) {
                stall.asked_peers.push((peer, stall.lasted));
                context.oob.send(peer, question(&context.comm, sequence.unwrap_or(0)));
            }
        }
        if let Some(sequence) = sequence {
            self.search.take_if(|search| search.sequence != sequence);
            self.search.get_or_insert(Search { sequence, asked: Some(me) });
            self.search_on(context);
        }
    }

    /// Passes over a rank that has not arrived, or has not answered since the last ask.
    fn search_on(&mut self, context: &LinkContext) {
        let Some(Search { sequence, asked }) = &mut self.search else { return };
        let (me, size) = (context.comm.rank, context.comm.hosts.len());
        let Some(last) = *asked else { return };
        let mut ring = (1..size).map(|step| (last + step) % size).take_while(|&rank| rank != me);
        *asked = ring.find(|rank| !self.gone.contains_key(rank));
        asked.inspect(|&rank| context.oob.send_once(rank, question(&context.comm, *sequence)));
    }
}
