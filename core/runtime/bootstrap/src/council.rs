//! How a channel's ranks agree on which of them carry on. No sockets or clock.
//!
//! The first rank that is not absent leads. It waits until every other has reported or is absent,
//! proposes, waits until all have accepted, and commits. If it goes, the next takes over, and
//! proposes again whatever the latest leader had proposed. Nothing is committed before all hold
//! it, so all conclude alike, even if those who concluded first are gone a moment later.
//!
//! An absent rank may be alive and in an agreement of its own, so the leader proposes and commits
//! only with a quorum: the ranks that are present must outnumber the absent ranks that are not
//! *discounted*. A rank is discounted once it is known to take no part in any other side: it has
//! ended, has closed the channel, or has said that it knows that it is left out. A tie goes to the
//! side that has the first of all those ranks. Any two quorums then share a rank, which follows one
//! leader at a time and tells the next what it accepted.
//!
//! A rank that the user listed is discounted on the user's word, but only once it has had time to
//! answer. So ranks that can reach each other never both carry on, even if each lists the other.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest that a leader without a quorum waits for more ranks to be discounted.
pub(crate) const QUORUM_WAIT: Duration = Duration::from_secs(5);

/// How long of that it waits for listed ranks to answer, before it discounts them.
pub(crate) const LISTED_WAIT: Duration = Duration::from_secs(2);

/// Why a rank is left out, where no more is known.
pub(crate) const LOST_TOUCH: &str = "they had lost touch with it";

/// What the ranks that carry on have agreed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Accord {
    /// Who they are, in the order that they had.
    pub ranks: Vec<u32>,
    /// Whether all of them assented.
    pub unanimous: bool,
}

/// Why this rank does not carry on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeftOut {
    /// The other ranks carry on without it, for this reason.
    Excluded(String),
    /// Its side has no quorum.
    Outnumbered {
        /// How many ranks its side has.
        present: usize,
        /// The places, among the agreement's ranks, of those that may be alive on another side.
        unknown: Vec<usize>,
    },
}

/// Some of an agreement's ranks, as a bit for each place, so that any job's fit in a frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Places(Vec<u8>);

impl Places {
    fn of(ranks: &[u32], is_member: impl Fn(&u32) -> bool) -> Places {
        let bits = |ranks: &[u32]| {
            ranks.iter().rfold(0, |byte, rank| byte << 1 | u8::from(is_member(rank)))
        };
        Places(ranks.chunks(8).map(bits).collect())
    }

    fn has(&self, place: usize) -> bool {
        self.0.get(place / 8).is_some_and(|byte| byte >> (place % 8) & 1 == 1)
    }
}

/// An accord as it travels.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Motion {
    present: Places,
    unanimous: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    assent: bool,
    /// The ranks that the reporting rank's user listed.
    listed: Places,
    /// The last motion that the rank accepted, behind its leader's place.
    accepted: Option<(usize, Motion)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    /// Shows that the leader has come, and makes sure that it hears if the receiver goes.
    Summon,
    Report(Report),
    Propose(Motion),
    Accept,
    Commit(Motion),
    /// The sender knows that it is left out, and so can be discounted.
    Withdraw,
    /// The leader has no quorum, and gives up for its side.
    Outnumbered {
        present: usize,
        unknown: Places,
    },
}

/// A step, behind the number of agreements that came before its own.
pub(crate) type Letter = (u64, Step);

/// An agreement that this rank has entered.
struct Sitting {
    ranks: Arc<[u32]>,
    needs_quorum: bool,
    own: Report,
    /// The place of the rank that this one follows, or its own.
    leader: Option<usize>,
    summoned_by: BTreeSet<u32>,
    reports: BTreeMap<u32, Report>,
    proposal: Option<Motion>,
    /// How often this rank, as the leader, has proposed it, and how often each rank has accepted.
    rounds: usize,
    acceptances: BTreeMap<u32, usize>,
    /// The absent ranks that this leader has announced as left out.
    announced: BTreeSet<u32>,
    /// Whether this leader has heard from all that are present, and they are no quorum.
    lacks_quorum: bool,
    /// The time since the leader changed or took a step.
    waited: Duration,
}

#[derive(Default)]
pub(crate) struct Council {
    rank: u32,
    /// Ranks that are gone, have closed the channel or were left out.
    absent: BTreeSet<u32>,
    /// Those of them that are known to be on no other side.
    discounted: BTreeSet<u32>,
    left_out: Option<LeftOut>,
    concluded: u64,
    last: Option<Motion>,
    accord: Option<Accord>,
    /// Letters of an agreement that this rank has yet to enter.
    early: Vec<(u32, Letter)>,
    sitting: Option<Sitting>,
    pub(crate) outbox: Vec<(u32, Letter)>,
    /// Ranks to announce to the whole job as left out, before the letters in `outbox` are sent.
    pub(crate) exclusions: Vec<u32>,
}

impl Council {
    pub(crate) fn new(rank: u32) -> Council {
        Council { rank, ..Council::default() }
    }

    /// Enters the next agreement among `ranks`, which include this one.
    pub(crate) fn enter(
        &mut self,
        ranks: Arc<[u32]>,
        listed: &[u32],
        assent: bool,
        needs_quorum: bool,
    ) {
        let listed = BTreeSet::from_iter(listed);
        let listed = Places::of(&ranks, |rank| listed.contains(rank));
        self.sitting = self.left_out.is_none().then(|| Sitting {
            ranks,
            needs_quorum,
            own: Report { assent, listed, accepted: None },
            leader: None,
            summoned_by: BTreeSet::new(),
            reports: BTreeMap::new(),
            proposal: None,
            rounds: 0,
            acceptances: BTreeMap::new(),
            announced: BTreeSet::new(),
            lacks_quorum: false,
            waited: Duration::ZERO,
        });
        self.advance();
        std::mem::take(&mut self.early).into_iter().for_each(|(from, l)| self.receive(from, l));
    }

    /// How the agreement ended, once it has.
    pub(crate) fn take_outcome(&mut self) -> Option<Result<Accord, LeftOut>> {
        self.accord.take().map(Ok).or_else(|| self.left_out.clone().map(Err))
    }

    pub(crate) fn is_sitting(&self) -> bool {
        self.sitting.is_some()
    }

    pub(crate) fn is_left_out(&self) -> bool {
        self.left_out.is_some()
    }

    /// Counts `rank` as absent for good. If it is this very rank, `why` says what happened to it.
    pub(crate) fn lose(&mut self, rank: u32, why: impl FnOnce() -> String) {
        if rank == self.rank {
            self.withdraw(|| LeftOut::Excluded(why()));
        } else if self.absent.insert(rank) {
            self.advance();
        }
    }

    /// Counts another `rank` as absent for good, and as known to be on no other side.
    pub(crate) fn discount(&mut self, rank: u32) {
        if rank != self.rank && self.discounted.insert(rank) {
            self.absent.insert(rank);
            self.advance();
        }
    }

    /// Takes no more part in any agreement, and says so to the leaders that have asked.
    fn withdraw(&mut self, why: impl FnOnce() -> LeftOut) {
        self.left_out.get_or_insert_with(why);
        let summoners = self.sitting.take().into_iter().flat_map(|sitting| sitting.summoned_by);
        for rank in summoners.chain(self.early.drain(..).map(|(from, _)| from)) {
            self.outbox.push((rank, (self.concluded, Step::Withdraw)));
        }
    }

    /// The agreement, if this rank leads it and has been without a quorum for `limit`.
    fn without_quorum_for(&self, limit: Duration) -> Option<&Sitting> {
        self.sitting.as_ref().filter(|sitting| sitting.lacks_quorum && sitting.waited >= limit)
    }

    /// Discounts the ranks that this leader's side listed, once it has lacked a quorum for `limit`.
    pub(crate) fn discount_listed_after(&mut self, limit: Duration) {
        let Some(sitting) = self.without_quorum_for(limit) else { return };
        let reports = Vec::from_iter(sitting.reports_of_present(&self.absent));
        let is_listed = |place: usize| reports.iter().any(|report| report.listed.has(place));
        let places = (0..sitting.ranks.len()).filter(|place| is_listed(*place));
        for rank in Vec::from_iter(places.map(|place| sitting.ranks[place])) {
            self.discount(rank);
        }
    }

    /// Gives up for this leader's side, if it has been without a quorum for `limit`.
    pub(crate) fn give_up_after(&mut self, limit: Duration) {
        let Some(sitting) = self.without_quorum_for(limit) else { return };
        let present = self.others().count() + 1;
        let unknown = Places::of(&sitting.ranks, |rank| self.is_unknown(rank));
        let left_out = sitting.outnumbered(present, &unknown);
        self.tell_others(Step::Outnumbered { present, unknown });
        self.withdraw(|| left_out);
    }

    /// Counts `time` as spent waiting. It returns how long the ranks that are awaited have taken,
    /// and who they are. A leader that has come may be waiting too, so its time counts half.
    pub(crate) fn wait(&mut self, time: Duration) -> Option<(Duration, Vec<u32>)> {
        let sitting = self.sitting.as_mut()?;
        sitting.waited += time;
        let (leader, waited) = (sitting.ranks[sitting.leader?], sitting.waited);
        if leader == self.rank {
            return Some((waited, self.awaited().collect()));
        }
        Some((waited / (1 + u32::from(sitting.summoned_by.contains(&leader))), vec![leader]))
    }

    pub(crate) fn receive(&mut self, from: u32, (number, step): Letter) {
        if matches!(step, Step::Withdraw) {
            return self.discount(from);
        }
        if number < self.concluded {
            if let (Step::Summon | Step::Report(_), Some(last)) = (step, &self.last) {
                self.outbox.push((from, (self.concluded - 1, Step::Commit(last.clone()))));
            }
            return;
        }
        if self.is_left_out() {
            return self.outbox.push((from, (number, Step::Withdraw)));
        }
        let Some(sitting) = self.sitting.as_mut().filter(|_| number == self.concluded) else {
            return self.early.push((from, (number, step)));
        };
        let leader = sitting.leader.filter(|&place| sitting.ranks[place] == from);
        match (step, leader) {
            (Step::Commit(motion), _) => return self.conclude(motion),
            (Step::Summon, _) => drop(sitting.summoned_by.insert(from)),
            (Step::Report(report), _) => drop(sitting.reports.insert(from, report)),
            (Step::Accept, _) => *sitting.acceptances.entry(from).or_default() += 1,
            (Step::Propose(motion), Some(place)) => {
                sitting.own.accepted = Some((place, motion));
                self.outbox.push((from, (number, Step::Accept)));
            }
            (Step::Outnumbered { present, unknown }, Some(_)) => {
                let left_out = sitting.outnumbered(present, &unknown);
                return self.withdraw(|| left_out);
            }
            (Step::Propose(_) | Step::Outnumbered { .. } | Step::Withdraw, _) => {}
        }
        if leader.is_some() {
            sitting.waited = Duration::ZERO;
        }
        self.advance();
    }

    /// The other ranks that are not absent.
    fn others(&self) -> impl Iterator<Item = u32> {
        let ranks = self.sitting.iter().flat_map(|sitting| sitting.ranks.iter().copied());
        ranks.filter(|rank| *rank != self.rank && !self.absent.contains(rank))
    }

    /// Those whom this rank, as the leader, has yet to hear from.
    fn awaited(&self) -> impl Iterator<Item = u32> {
        self.others().filter(|rank| match &self.sitting {
            Some(Sitting { proposal: None, reports, .. }) => !reports.contains_key(rank),
            Some(Sitting { acceptances, rounds, .. }) => acceptances.get(rank) != Some(rounds),
            None => false,
        })
    }

    /// Whether `rank` is absent, and may be alive on another side.
    fn is_unknown(&self, rank: &u32) -> bool {
        self.absent.contains(rank) && !self.discounted.contains(rank)
    }

    fn has_quorum(&self, ranks: &[u32]) -> bool {
        let mut counted = ranks.iter().filter(|rank| !self.discounted.contains(rank));
        let unknown = ranks.iter().filter(|rank| self.is_unknown(rank)).count();
        let present = counted.clone().count() - unknown;
        present > unknown || present == unknown && counted.next() == Some(&self.rank)
    }

    fn tell_others(&mut self, step: Step) {
        let letters = Vec::from_iter(self.others().map(|to| (to, (self.concluded, step.clone()))));
        self.outbox.extend(letters);
    }

    fn advance(&mut self) {
        let Some(sitting) = &mut self.sitting else { return };
        let place = sitting.ranks.iter().position(|rank| !self.absent.contains(rank));
        let Some(leader) = place.map(|place| sitting.ranks[place]) else { return };
        if std::mem::replace(&mut sitting.leader, place) != place {
            sitting.waited = Duration::ZERO;
            if leader == self.rank {
                self.tell_others(Step::Summon);
            } else {
                self.outbox.push((leader, (self.concluded, Step::Report(sitting.own.clone()))));
            }
        }
        while leader == self.rank && self.awaited().next().is_none() && self.lead() {}
    }

    /// Takes the leader's next step, now that all who are present have answered. It returns whether
    /// there may be another to take at once.
    fn lead(&mut self) -> bool {
        let Some(ranks) = self.sitting.as_ref().map(|sitting| sitting.ranks.clone()) else {
            return false;
        };
        let unknown = Vec::from_iter(ranks.iter().copied().filter(|rank| self.is_unknown(rank)));
        let has_quorum = self.has_quorum(&ranks);
        let Some(sitting) = &mut self.sitting else { return false };
        let announced = self.exclusions.len();
        self.exclusions.extend(unknown.iter().filter(|rank| sitting.announced.insert(**rank)));
        let has_new_exclusions = self.exclusions.len() > announced;

        if sitting.needs_quorum && !has_quorum {
            // Summoned, an absent rank that can still be reached withdraws, and one that has ended
            // is found out. The others learn that their leader is still at work.
            let is_first = !std::mem::replace(&mut sitting.lacks_quorum, true);
            if is_first || has_new_exclusions {
                sitting.waited = Duration::ZERO;
                let summons = unknown.into_iter().map(|to| (to, (self.concluded, Step::Summon)));
                self.outbox.extend(summons);
                self.tell_others(Step::Summon);
            }
            return false;
        }
        sitting.lacks_quorum = false;
        // An acceptance counts only if its rank had heard of every exclusion. Should that rank end,
        // the ranks that it leaves out then hear of that before they can discount it.
        if let Some(motion) = sitting.proposal.clone().filter(|_| !has_new_exclusions) {
            self.tell_others(Step::Commit(motion.clone()));
            self.conclude(motion);
            return false;
        }
        let motion = sitting.proposal.take().unwrap_or_else(|| sitting.motion(&self.absent));
        sitting.proposal = Some(motion.clone());
        sitting.rounds += 1;
        sitting.waited = Duration::ZERO;
        self.tell_others(Step::Propose(motion));
        true
    }

    fn conclude(&mut self, motion: Motion) {
        let Some(sitting) = self.sitting.take() else { return };
        // Ranks that turned to this one, as their leader or as its follower, get no other word.
        for &rank in sitting.reports.keys().chain(&sitting.summoned_by) {
            self.outbox.push((rank, (self.concluded, Step::Commit(motion.clone()))));
        }
        let mut ranks = Vec::new();
        for (place, &rank) in sitting.ranks.iter().enumerate() {
            if motion.present.has(place) {
                ranks.push(rank);
            } else {
                // It cannot conclude this agreement with a place, so it enters no later one.
                self.lose(rank, || LOST_TOUCH.into());
                self.discount(rank);
            }
        }
        let is_in = ranks.contains(&self.rank);
        self.accord = is_in.then_some(Accord { ranks, unanimous: motion.unanimous });
        (self.concluded, self.last) = (self.concluded + 1, Some(motion));
    }
}

impl Sitting {
    /// The reports of the ranks that are not `absent`, this rank's own included.
    fn reports_of_present(&self, absent: &BTreeSet<u32>) -> impl Iterator<Item = &Report> {
        let heard = self.reports.iter().filter(|(rank, _)| !absent.contains(rank));
        heard.map(|(_, report)| report).chain([&self.own])
    }

    fn motion(&self, absent: &BTreeSet<u32>) -> Motion {
        let reports = Vec::from_iter(self.reports_of_present(absent));
        let accepted = reports.iter().filter_map(|report| report.accepted.as_ref());
        if let Some((_, motion)) = accepted.max_by_key(|(leader, _)| *leader) {
            return motion.clone();
        }
        let unanimous = reports.iter().all(|report| report.assent);
        Motion { present: Places::of(&self.ranks, |rank| !absent.contains(rank)), unanimous }
    }

    fn outnumbered(&self, present: usize, unknown: &Places) -> LeftOut {
        let unknown = (0..self.ranks.len()).filter(|place| unknown.has(*place)).collect();
        LeftOut::Outnumbered { present, unknown }
    }
}
