//! Decides when a wait has become a failure, and whose.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{
    Failure, FailureKind, Mailbox,
    connect::Context,
    link::Lane,
    mail::{Account, Letter, Tally, encode},
};

/// How long a wait lasts before the peers are asked what they are doing, and again between asks.
const ASK_AFTER: Duration = Duration::from_millis(500);

/// How long what a peer sent before it went is given to arrive.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// How long a wait for living ranks may last once any rank is dead. It spares a call that only
/// needs to finish, when a rank that has done its part exits without a goodbye.
const AFTER_A_DEATH: Duration = Duration::from_millis(500);

/// The most peers that one wait asks, or names.
const PEERS_ASKED: usize = 8;

/// How long something has made no progress.
#[derive(Debug, Default)]
pub(crate) struct Stall {
    moves: u64,
    since: Option<Instant>,
    asked: Duration,
}

impl Stall {
    /// Under a short timeout it asks more often, so that blame has time to travel.
    fn should_ask(&self, lasted: Duration, timeout: Option<Duration>) -> bool {
        lasted >= self.asked + timeout.map_or(ASK_AFTER, |timeout| ASK_AFTER.min(timeout / 16))
    }

    /// The time since `moves` last changed, as far as this has seen.
    pub(crate) fn lasted(&mut self, moves: u64, now: Instant) -> Duration {
        if self.moves != moves {
            *self = Self { moves, ..Self::default() };
        }
        now.saturating_duration_since(*self.since.get_or_insert(now))
    }
}

/// A call that has made no progress.
pub(crate) struct Wait<'a> {
    pub(crate) stall: &'a mut Stall,
    pub(crate) lasted: Duration,
    pub(crate) timeout: Option<Duration>,
    /// The call, as messages name it.
    pub(crate) what: String,
    /// The number of the call, if it is a collective.
    pub(crate) sequence: Option<u64>,
    /// The links that it waits on, each with whether it waits to receive.
    pub(crate) links: Vec<(usize, bool)>,
}

struct Departure {
    death: Option<String>,
    /// When the engine first had the time after hearing of it.
    heard: Option<Instant>,
}

/// What is known of the other ranks.
#[derive(Default)]
pub(crate) struct Watch {
    gone: BTreeMap<usize, Departure>,
    /// Ranks that are being destroyed, and all that they sent over networks.
    closing: BTreeMap<usize, Tally>,
    accounts: BTreeMap<usize, Account>,
}

impl Watch {
    pub(crate) fn note_gone(&mut self, rank: usize, death: Option<String>) {
        let departure = self.gone.entry(rank).or_insert(Departure { death: None, heard: None });
        departure.death = departure.death.take().or(death);
    }

    pub(crate) fn note_closing(&mut self, rank: usize, tally: Tally) {
        self.closing.insert(rank, tally);
    }

    pub(crate) fn note_account(&mut self, rank: usize, account: Account) {
        self.accounts.insert(rank, account);
    }

    pub(crate) fn has_gone(&self, rank: usize) -> bool {
        self.gone.contains_key(&rank)
    }

    /// Whether `rank` will receive nothing more.
    pub(crate) fn has_stopped_receiving(&self, rank: usize) -> bool {
        self.has_gone(rank) || self.closing.contains_key(&rank)
    }

    /// Whether a wait that has lasted so long needs judging. Shorter ones cost no allocation.
    pub(crate) fn is_due(
        &self,
        stall: &Stall,
        lasted: Duration,
        timeout: Option<Duration>,
    ) -> bool {
        let departures = !(self.gone.is_empty() && self.closing.is_empty());
        stall.should_ask(lasted, timeout)
            || timeout.is_some_and(|timeout| lasted >= timeout)
            || departures && lasted >= LAST_WORDS
    }

    /// The failure to report if `rank` is dead.
    pub(crate) fn death_of(&self, rank: usize, context: &Context<'_>) -> Option<Failure> {
        let how = self.gone.get(&rank)?.death.as_ref()?;
        let text =
            format!("{} died: {how}. Its own output may say why", context.courier.name(rank));
        Some(Failure { kind: FailureKind::PeerGone, rank, text })
    }

    /// Fails a wait that cannot end, or has gone on too long, and asks its peers what they do.
    pub(crate) fn judge(
        &mut self,
        wait: Wait<'_>,
        context: &mut Context<'_>,
        mailbox: &Mailbox,
        now: Instant,
    ) -> Result<(), Failure> {
        let me = context.courier.name(context.setup.rank);
        let mut known_for = |rank: usize| {
            let heard = *self.gone.get_mut(&rank)?.heard.get_or_insert(now);
            Some(now.saturating_duration_since(heard).min(wait.lasted))
        };
        let (mut peers, mut absent) = (Vec::new(), None);
        for &(index, receives) in &wait.links {
            let route = &mut context.links.routes[index];
            let (peer, lane) = (route.peer, route.lane as usize);
            let received = route.link.as_net().map_or(0, |link| link.frames_received());
            let is_spent = |tally: &Tally| !receives || received >= tally.sent[lane];
            if known_for(peer).is_some_and(|time| time >= LAST_WORDS)
                || wait.lasted >= ASK_AFTER && self.closing.get(&peer).is_some_and(is_spent)
            {
                absent.get_or_insert(peer);
            }
            peers.push(peer);
        }
        let dead = self.gone.iter().find(|gone| gone.1.death.is_some()).map(|gone| *gone.0);
        if let Some(dead) = dead {
            let heard = self.gone.get_mut(&dead).map(|gone| *gone.heard.get_or_insert(now));
            let time = heard.map(|heard| now.saturating_duration_since(heard).min(wait.lasted));
            // A rank that left after a death most likely left because of it.
            if absent.is_some() || time >= Some(AFTER_A_DEATH) {
                let death = absent.and_then(|rank| self.death_of(rank, context));
                return death.or_else(|| self.death_of(dead, context)).map_or(Ok(()), Err);
            }
        }
        if let Some(rank) = absent {
            let text = format!(
                "{} has left the communicator, while {me} waits for it in {}. Every rank must \
                 make the same calls before it drops the communicator or exits",
                context.courier.name(rank),
                wait.what
            );
            return Err(Failure { kind: FailureKind::PeerGone, rank, text });
        }

        peers.sort_unstable();
        peers.dedup();
        let culprits = self.culprits(&peers, wait.sequence);
        if let Some(timeout) = wait.timeout.filter(|&timeout| wait.lasted >= timeout) {
            return Err(self.timeout(&wait, &culprits, &me, timeout, context));
        }
        if wait.stall.should_ask(wait.lasted, wait.timeout) {
            // Before the first answers, every peer looks silent.
            if let (Some(sequence), [first, ..]) = (wait.sequence, &culprits[..])
                && !wait.stall.asked.is_zero()
            {
                mailbox.blame(sequence, *first);
            }
            wait.stall.asked = wait.lasted;
            let ask = encode(&Letter::Ask(wait.sequence.unwrap_or(0)));
            let indirect = culprits.first().filter(|first| !peers.contains(first));
            let asked = indirect.into_iter().chain(&peers).filter(|&&p| p != context.setup.rank);
            asked.take(PEERS_ASKED).for_each(|&peer| context.courier.send(peer, ask.clone()));
        }
        Ok(())
    }

    /// Who holds up a wait for `peers`: those that have not reached the call or do not answer, or
    /// else whoever they say holds them up, or else they themselves.
    fn culprits(&self, peers: &[usize], sequence: Option<u64>) -> Vec<usize> {
        let account = |peer: &usize| self.accounts.get(peer).filter(|a| Some(a.asked) == sequence);
        let is_late = |peer: &usize| account(peer).is_none_or(|a| a.latest < a.asked);
        let mut late: Vec<usize> = peers.iter().copied().filter(is_late).collect();
        // Of those not heard from, some were never asked.
        late.sort_by_key(|peer| account(peer).is_none());
        if late.is_empty() {
            late.extend(peers.iter().find_map(|peer| account(peer)?.held_up_by));
        }
        if late.is_empty() { peers.to_vec() } else { late }
    }

    fn timeout(
        &self,
        wait: &Wait<'_>,
        peers: &[usize],
        me: &str,
        timeout: Duration,
        context: &Context<'_>,
    ) -> Failure {
        let doing = |&peer: &usize| {
            let name = context.courier.name(peer);
            match self.accounts.get(&peer) {
                Some(Account { latest: 0, .. }) => format!("{name}, which has begun no collective"),
                Some(Account { latest, latest_call: Some(call), .. }) => {
                    format!("{name}, whose latest is call {latest}, {call}")
                }
                _ => name,
            }
        };
        let named: Vec<String> = peers.iter().take(PEERS_ASKED).map(doing).collect();
        let text = format!(
            "{me} made no progress for {timeout:?} in {}, waiting for {}. If that rank is only \
             slow, raise OXCCL_TIMEOUT",
            wait.what,
            named.join("; and for ")
        );
        let rank = peers.first().copied().unwrap_or(context.setup.rank);
        Failure { kind: FailureKind::Timeout, rank, text }
    }
}

/// How many frames have passed on the network links to `peer`.
pub(crate) fn tally(context: &mut Context<'_>, peer: usize) -> Tally {
    let mut tally = Tally::default();
    for lane in Lane::ALL {
        let index = context.links.find(peer, lane);
        if let Some(link) = index.and_then(|index| context.links.get(index).0.as_net()) {
            tally.sent[lane as usize] = link.frames_sent();
            tally.received[lane as usize] = link.frames_received();
        }
    }
    tally
}
