//! The protocol by which a channel's ranks agree on which of them continue, in `shrink` and `grow`.
//! It is a state machine with no sockets or clock, and resembles single-decree Paxos.
//!
//! The leader is the first rank that is not absent. A round has three phases:
//!
//! 1. The leader sends `Prepare`, and waits until every other rank has sent a `Report` or is
//!    absent.
//! 2. It sends `Propose` with the ranks that are present, and waits until all have sent `Accept`.
//! 3. It sends `Commit`.
//!
//! If the leader is lost, the next rank takes over, and proposes again whatever the latest leader
//! had proposed. Nothing is committed before all ranks have accepted it, so all decide alike, even
//! if the ranks that decided first exit a moment later.
//!
//! An absent rank may be alive across a partition, in a round of its own. So the leader proposes
//! and commits only with a quorum: the ranks that are present must outnumber the absent ranks that
//! could still vote. A rank becomes *non-voting* once it is known to be on no other side: it has
//! ended, has closed the channel, or has confirmed that it is left out. A tie goes to the side that
//! has the first voting rank. Any two quorums then share a rank, which follows one leader at a time
//! and tells the next leader what it accepted.
//!
//! A rank that the user listed for exclusion also becomes non-voting, but only after it has had
//! time to answer. So two ranks that can reach each other never both continue, even if each lists
//! the other.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest that a leader without a quorum waits for more ranks to become non-voting.
pub(crate) const QUORUM_WAIT: Duration = Duration::from_secs(5);

/// How long such a leader waits for listed ranks to answer, before it marks them non-voting.
pub(crate) const LISTED_WAIT: Duration = Duration::from_secs(2);

/// The reason given to a rank that is left out, if no better reason is known.
pub(crate) const UNREACHABLE: &str = "they could no longer reach it";

/// The result of an agreement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// The ranks that continue, in their old order.
    pub ranks: Vec<u32>,
    /// Whether all of those ranks voted yes.
    pub unanimous: bool,
}

/// Why this rank does not continue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeftOut {
    /// The other ranks continue without this rank, for the given reason.
    Excluded(String),
    /// This rank's side of a partition has no quorum.
    Outnumbered {
        /// How many ranks this side has.
        present: usize,
        /// The indices, among the agreement's ranks, of those that may be alive on another side.
        unknown: Vec<usize>,
    },
}

/// A subset of an agreement's ranks, as one bit for each index, so that it always fits in a frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankSet(Vec<u8>);

impl RankSet {
    fn of(ranks: &[u32], is_member: impl Fn(&u32) -> bool) -> RankSet {
        let bits = |ranks: &[u32]| {
            ranks.iter().rfold(0, |byte, rank| byte << 1 | u8::from(is_member(rank)))
        };
        RankSet(ranks.chunks(8).map(bits).collect())
    }

    fn has(&self, index: usize) -> bool {
        self.0.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
    }
}

/// A [`Decision`] in the form that messages carry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    present: RankSet,
    unanimous: bool,
}

/// A rank's answer to a leader in the first phase.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    vote: bool,
    /// The ranks that the reporting rank's user listed.
    listed: RankSet,
    /// The last proposal that the rank accepted, with the index of the leader that made it.
    accepted: Option<(usize, Proposal)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum MsgKind {
    /// Announces a leader. It also opens a connection, so the leader hears if the receiver dies.
    Prepare,
    Report(Report),
    Propose(Proposal),
    Accept,
    Commit(Proposal),
    /// The sender knows that it is left out, and so is non-voting.
    Withdraw,
    /// The leader has no quorum, and gives up for its side.
    Outnumbered {
        present: usize,
        unknown: RankSet,
    },
}

/// A message, with the number of the round that it belongs to.
pub(crate) type AgreementMsg = (u64, MsgKind);

/// One agreement, from when this rank enters it until it decides.
struct Round {
    ranks: Arc<[u32]>,
    needs_quorum: bool,
    own_report: Report,
    /// The index of the rank that this rank follows, which may be itself.
    leader: Option<usize>,
    prepared_by: BTreeSet<u32>,
    reports: BTreeMap<u32, Report>,
    proposal: Option<Proposal>,
    /// How often this rank, as leader, has sent the proposal. `acceptances` counts the replies.
    proposals_sent: usize,
    acceptances: BTreeMap<u32, usize>,
    /// The absent ranks that this leader has announced as left out.
    announced: BTreeSet<u32>,
    /// Whether this leader has heard from all ranks that are present, and they are not a quorum.
    lacks_quorum: bool,
    /// The time since the leader changed or took a step.
    waited: Duration,
}

/// One rank's state over all the agreements of a channel. The caller sends what is in `outbox`.
#[derive(Default)]
pub(crate) struct Agreement {
    rank: u32,
    /// Ranks that are gone, have closed the channel or were left out.
    absent: BTreeSet<u32>,
    /// The absent ranks that are known to be on no other side.
    non_voting: BTreeSet<u32>,
    left_out: Option<LeftOut>,
    /// How many rounds this rank has decided, which is also the number of the next round.
    decided: u64,
    last_decision: Option<Proposal>,
    decision: Option<Decision>,
    /// Messages for a round that this rank has not entered yet.
    early: Vec<(u32, AgreementMsg)>,
    round: Option<Round>,
    pub(crate) outbox: Vec<(u32, AgreementMsg)>,
    /// Ranks to announce to the whole job as left out, before the messages in `outbox` are sent.
    pub(crate) exclusions: Vec<u32>,
}

impl Agreement {
    pub(crate) fn new(rank: u32) -> Agreement {
        Agreement { rank, ..Agreement::default() }
    }

    /// Enters the next round among `ranks`, which include this rank.
    pub(crate) fn enter(
        &mut self,
        ranks: Arc<[u32]>,
        listed: &[u32],
        vote: bool,
        needs_quorum: bool,
    ) {
        let listed = BTreeSet::from_iter(listed);
        let listed = RankSet::of(&ranks, |rank| listed.contains(rank));
        self.round = self.left_out.is_none().then(|| Round {
            ranks,
            needs_quorum,
            own_report: Report { vote, listed, accepted: None },
            leader: None,
            prepared_by: BTreeSet::new(),
            reports: BTreeMap::new(),
            proposal: None,
            proposals_sent: 0,
            acceptances: BTreeMap::new(),
            announced: BTreeSet::new(),
            lacks_quorum: false,
            waited: Duration::ZERO,
        });
        self.advance();
        std::mem::take(&mut self.early)
            .into_iter()
            .for_each(|(from, message)| self.receive(from, message));
    }

    /// How the agreement ended, once it has.
    pub(crate) fn take_outcome(&mut self) -> Option<Result<Decision, LeftOut>> {
        self.decision.take().map(Ok).or_else(|| self.left_out.clone().map(Err))
    }

    pub(crate) fn is_in_round(&self) -> bool {
        self.round.is_some()
    }

    pub(crate) fn is_left_out(&self) -> bool {
        self.left_out.is_some()
    }

    /// Marks `rank` as permanently absent. If that is this rank, `why` gives the reason.
    pub(crate) fn mark_absent(&mut self, rank: u32, why: impl FnOnce() -> String) {
        if rank == self.rank {
            self.withdraw(|| LeftOut::Excluded(why()));
        } else if self.absent.insert(rank) {
            self.advance();
        }
    }

    /// Marks another `rank` as permanently absent, and as known to be on no other side.
    pub(crate) fn mark_non_voting(&mut self, rank: u32) {
        if rank != self.rank && self.non_voting.insert(rank) {
            self.absent.insert(rank);
            self.advance();
        }
    }

    /// Stops taking part in all agreements, and tells the leaders that have asked.
    fn withdraw(&mut self, why: impl FnOnce() -> LeftOut) {
        self.left_out.get_or_insert_with(why);
        let leaders = self.round.take().into_iter().flat_map(|round| round.prepared_by);
        for rank in leaders.chain(self.early.drain(..).map(|(from, _)| from)) {
            self.outbox.push((rank, (self.decided, MsgKind::Withdraw)));
        }
    }

    /// The round, if this rank leads it and has been without a quorum for `limit`.
    fn without_quorum_for(&self, limit: Duration) -> Option<&Round> {
        self.round.as_ref().filter(|round| round.lacks_quorum && round.waited >= limit)
    }

    /// Marks the ranks that this side listed as non-voting, after `limit` without a quorum.
    pub(crate) fn mark_listed_non_voting_after(&mut self, limit: Duration) {
        let Some(round) = self.without_quorum_for(limit) else { return };
        let reports = Vec::from_iter(round.reports_of_present(&self.absent));
        let is_listed = |index: usize| reports.iter().any(|report| report.listed.has(index));
        let indices = (0..round.ranks.len()).filter(|index| is_listed(*index));
        for rank in Vec::from_iter(indices.map(|index| round.ranks[index])) {
            self.mark_non_voting(rank);
        }
    }

    /// Gives up for this leader's side, if it has been without a quorum for `limit`.
    pub(crate) fn give_up_after(&mut self, limit: Duration) {
        let Some(round) = self.without_quorum_for(limit) else { return };
        let present = self.others().count() + 1;
        let unknown = RankSet::of(&round.ranks, |rank| self.is_unknown(rank));
        let left_out = round.outnumbered(present, &unknown);
        self.tell_others(MsgKind::Outnumbered { present, unknown });
        self.withdraw(|| left_out);
    }

    /// Adds `time` to the wait, and returns the total wait and the ranks that are awaited. A leader
    /// that has sent `Prepare` may itself be waiting for a rank, so its time counts half.
    pub(crate) fn wait(&mut self, time: Duration) -> Option<(Duration, Vec<u32>)> {
        let round = self.round.as_mut()?;
        round.waited += time;
        let leader = round.ranks[round.leader?];
        let waited = round.waited;
        if leader == self.rank {
            return Some((waited, self.awaited().collect()));
        }
        Some((waited / (1 + u32::from(round.prepared_by.contains(&leader))), vec![leader]))
    }

    pub(crate) fn receive(&mut self, from: u32, (number, kind): AgreementMsg) {
        if matches!(kind, MsgKind::Withdraw) {
            return self.mark_non_voting(from);
        }

        // The sender is still in a round that this rank has decided, so give it the decision.
        if number < self.decided {
            if let (MsgKind::Prepare | MsgKind::Report(_), Some(last_decision)) =
                (kind, &self.last_decision)
            {
                self.outbox
                    .push((from, (self.decided - 1, MsgKind::Commit(last_decision.clone()))));
            }
            return;
        }
        if self.is_left_out() {
            return self.outbox.push((from, (number, MsgKind::Withdraw)));
        }

        // Keep the message if this rank has not entered its round yet.
        let Some(round) = self.round.as_mut().filter(|_| number == self.decided) else {
            return self.early.push((from, (number, kind)));
        };

        // A proposal counts only from the leader that this rank follows now.
        let leader = round.leader.filter(|&index| round.ranks[index] == from);
        match (kind, leader) {
            (MsgKind::Commit(proposal), _) => return self.decide(proposal),
            (MsgKind::Prepare, _) => drop(round.prepared_by.insert(from)),
            (MsgKind::Report(report), _) => drop(round.reports.insert(from, report)),
            (MsgKind::Accept, _) => *round.acceptances.entry(from).or_default() += 1,
            (MsgKind::Propose(proposal), Some(index)) => {
                round.own_report.accepted = Some((index, proposal));
                self.outbox.push((from, (number, MsgKind::Accept)));
            }
            (MsgKind::Outnumbered { present, unknown }, Some(_)) => {
                let left_out = round.outnumbered(present, &unknown);
                return self.withdraw(|| left_out);
            }
            (MsgKind::Propose(_) | MsgKind::Outnumbered { .. } | MsgKind::Withdraw, _) => {}
        }
        if leader.is_some() {
            round.waited = Duration::ZERO;
        }
        self.advance();
    }

    /// The other ranks that are not absent.
    fn others(&self) -> impl Iterator<Item = u32> {
        let ranks = self.round.iter().flat_map(|round| round.ranks.iter().copied());
        ranks.filter(|rank| *rank != self.rank && !self.absent.contains(rank))
    }

    /// The ranks that this rank, as leader, has yet to hear from in the current phase.
    fn awaited(&self) -> impl Iterator<Item = u32> {
        self.others().filter(|rank| match &self.round {
            Some(Round { proposal: None, reports, .. }) => !reports.contains_key(rank),
            Some(Round { acceptances, proposals_sent, .. }) => {
                acceptances.get(rank) != Some(proposals_sent)
            }
            None => false,
        })
    }

    /// Whether `rank` is absent, and may be alive on another side.
    fn is_unknown(&self, rank: &u32) -> bool {
        self.absent.contains(rank) && !self.non_voting.contains(rank)
    }

    fn has_quorum(&self, ranks: &[u32]) -> bool {
        let mut counted = ranks.iter().filter(|rank| !self.non_voting.contains(rank));
        let unknown = ranks.iter().filter(|rank| self.is_unknown(rank)).count();
        let present = counted.clone().count() - unknown;
        present > unknown || present == unknown && counted.next() == Some(&self.rank)
    }

    fn tell_others(&mut self, kind: MsgKind) {
        let messages = Vec::from_iter(self.others().map(|to| (to, (self.decided, kind.clone()))));
        self.outbox.extend(messages);
    }

    /// Follows the current leader, and takes every step that this rank can take as leader.
    fn advance(&mut self) {
        let Some(round) = &mut self.round else { return };
        let index = round.ranks.iter().position(|rank| !self.absent.contains(rank));
        let Some(leader) = index.map(|index| round.ranks[index]) else { return };

        // A new leader restarts the first phase.
        if std::mem::replace(&mut round.leader, index) != index {
            round.waited = Duration::ZERO;
            if leader == self.rank {
                self.tell_others(MsgKind::Prepare);
            } else {
                self.outbox
                    .push((leader, (self.decided, MsgKind::Report(round.own_report.clone()))));
            }
        }
        while leader == self.rank && self.awaited().next().is_none() && self.lead() {}
    }

    /// Takes the leader's next step, now that all present ranks have answered. Returns whether
    /// another step may be possible at once.
    fn lead(&mut self) -> bool {
        let Some(ranks) = self.round.as_ref().map(|round| round.ranks.clone()) else {
            return false;
        };
        let unknown = Vec::from_iter(ranks.iter().copied().filter(|rank| self.is_unknown(rank)));
        let has_quorum = self.has_quorum(&ranks);
        let Some(round) = &mut self.round else { return false };

        // Tell the whole job about absent ranks that may be alive, so that they can withdraw.
        let announced = self.exclusions.len();
        self.exclusions.extend(unknown.iter().filter(|rank| round.announced.insert(**rank)));
        let has_new_exclusions = self.exclusions.len() > announced;

        if round.needs_quorum && !has_quorum {
            // Send `Prepare` to the absent ranks too. One that is reachable withdraws, and one that
            // has ended is detected. Both bring a quorum nearer. The present ranks learn that their
            // leader is alive.
            let is_first = !std::mem::replace(&mut round.lacks_quorum, true);
            if is_first || has_new_exclusions {
                round.waited = Duration::ZERO;
                let prepares = unknown.into_iter().map(|to| (to, (self.decided, MsgKind::Prepare)));
                self.outbox.extend(prepares);
                self.tell_others(MsgKind::Prepare);
            }
            return false;
        }
        round.lacks_quorum = false;
        // Third phase: commit. An acceptance counts only if its rank had heard of every exclusion.
        // If that rank then ends, the excluded ranks hear of their exclusion before they can mark
        // it non-voting.
        if let Some(proposal) = round.proposal.clone().filter(|_| !has_new_exclusions) {
            self.tell_others(MsgKind::Commit(proposal.clone()));
            self.decide(proposal);
            return false;
        }

        // Second phase: propose, or propose again because there are new exclusions.
        let proposal = round.proposal.take().unwrap_or_else(|| round.proposal(&self.absent));
        round.proposal = Some(proposal.clone());
        round.proposals_sent += 1;
        round.waited = Duration::ZERO;
        self.tell_others(MsgKind::Propose(proposal));
        true
    }

    fn decide(&mut self, proposal: Proposal) {
        let Some(round) = self.round.take() else { return };
        // Ranks that chose this rank as their leader or follower may get no other commit.
        for &rank in round.reports.keys().chain(&round.prepared_by) {
            self.outbox.push((rank, (self.decided, MsgKind::Commit(proposal.clone()))));
        }
        let mut ranks = Vec::new();
        for (index, &rank) in round.ranks.iter().enumerate() {
            if proposal.present.has(index) {
                ranks.push(rank);
            } else {
                // The rank is not in this decision, so it can take part in no later round.
                self.mark_absent(rank, || UNREACHABLE.into());
                self.mark_non_voting(rank);
            }
        }
        let is_in = ranks.contains(&self.rank);
        self.decision = is_in.then_some(Decision { ranks, unanimous: proposal.unanimous });
        self.decided += 1;
        self.last_decision = Some(proposal);
    }
}

impl Round {
    /// The reports of the ranks that are not `absent`, this rank's own included.
    fn reports_of_present(&self, absent: &BTreeSet<u32>) -> impl Iterator<Item = &Report> {
        let heard = self.reports.iter().filter(|(rank, _)| !absent.contains(rank));
        heard.map(|(_, report)| report).chain([&self.own_report])
    }

    /// The proposal to make: the latest that any present rank has accepted, or else a new one.
    fn proposal(&self, absent: &BTreeSet<u32>) -> Proposal {
        let reports = Vec::from_iter(self.reports_of_present(absent));
        let accepted = reports.iter().filter_map(|report| report.accepted.as_ref());
        if let Some((_, proposal)) = accepted.max_by_key(|(leader, _)| *leader) {
            return proposal.clone();
        }
        let unanimous = reports.iter().all(|report| report.vote);
        Proposal { present: RankSet::of(&self.ranks, |rank| !absent.contains(rank)), unanimous }
    }

    fn outnumbered(&self, present: usize, unknown: &RankSet) -> LeftOut {
        let unknown = (0..self.ranks.len()).filter(|index| unknown.has(*index)).collect();
        LeftOut::Outnumbered { present, unknown }
    }
}
