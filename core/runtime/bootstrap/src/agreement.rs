//! The protocol by which a channel's ranks agree on which of them continue, in `shrink` and `grow`.
//! It is a state machine with no sockets or clock, and resembles single-decree Paxos.
//!
//! Each call of `shrink` or `grow` is one *instance* of the protocol. Its leader is the first rank
//! that is not absent. An instance has three phases:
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
//! An absent rank may be alive across a partition, with its own leader. So a leader proposes
//! and commits only with a quorum: the ranks that are present must outnumber the absent ranks that
//! could still vote. A rank becomes *non-voting* once it is known to be on no other side: it has
//! ended, has closed the channel, or has confirmed that it is left out. A tie goes to the side that
//! has the first voting rank. Any two quorums then share a rank, which follows one leader at a time
//! and tells the next leader what it accepted.
//!
//! A rank in the user's `excluded` list also becomes non-voting, but only after it has had time to
//! answer. So two ranks that can reach each other never both continue, even if each excludes the
//! other.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest that a leader without a quorum waits for more ranks to become non-voting.
pub(crate) const QUORUM_WAIT: Duration = Duration::from_secs(5);

/// How long such a leader waits for excluded ranks to answer, before it marks them non-voting.
pub(crate) const EXCLUDED_WAIT: Duration = Duration::from_secs(2);

/// The reason given to a rank that is left out, if no better reason is known.
pub(crate) const UNREACHABLE: &str = "they could no longer reach it";

/// The result of an agreement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// The ranks that continue, in their old order.
    pub ranks: Vec<u32>,
    /// For `grow`: whether all of those ranks have joined the new job.
    pub all_joined: bool,
}

/// Why this rank does not continue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeftOut {
    /// The other ranks continue without this rank, for the given reason.
    ByOthers(String),
    /// This rank's side of a partition has no quorum.
    Outnumbered {
        /// How many ranks this side has.
        present: usize,
        /// The indices, among the agreement's ranks, of those that may be alive on another side.
        maybe_alive: Vec<usize>,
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
    all_joined: bool,
}

/// A rank's answer to a leader in the first phase.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    /// For `grow`: whether the rank has joined the new job. `shrink` always reports true.
    joined: bool,
    /// The `excluded` list that the reporting rank's user passed to `shrink`.
    excluded: RankSet,
    /// The last proposal that the rank accepted, with the index of the leader that made it.
    accepted: Option<(usize, Proposal)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum MsgKind {
    /// Says that the sender is the leader. It also opens a connection, so the leader hears if the
    /// receiver dies.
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
        maybe_alive: RankSet,
    },
}

/// A message, with the number of the instance that it belongs to.
pub(crate) type AgreementMsg = (u64, MsgKind);

/// One agreement, from when this rank enters it until it decides.
struct Instance {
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
    /// The absent ranks that this leader has flooded as left out.
    flooded: BTreeSet<u32>,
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
    /// How many instances this rank has decided, which is also the number of the next instance.
    decided: u64,
    last_decision: Option<Proposal>,
    decision: Option<Decision>,
    /// Messages for an instance that this rank has not entered yet.
    early: Vec<(u32, AgreementMsg)>,
    instance: Option<Instance>,
    pub(crate) outbox: Vec<(u32, AgreementMsg)>,
    /// Ranks to flood as left out, before the messages in `outbox` are sent.
    pub(crate) left_out_to_flood: Vec<u32>,
}

impl Agreement {
    pub(crate) fn new(rank: u32) -> Agreement {
        Agreement { rank, ..Agreement::default() }
    }

    /// Enters the next instance among `ranks`, which include this rank.
    pub(crate) fn enter(
        &mut self,
        ranks: Arc<[u32]>,
        excluded: &[u32],
        joined: bool,
        needs_quorum: bool,
    ) {
        let excluded = BTreeSet::from_iter(excluded);
        let excluded = RankSet::of(&ranks, |rank| excluded.contains(rank));
        self.instance = self.left_out.is_none().then(|| Instance {
            ranks,
            needs_quorum,
            own_report: Report { joined, excluded, accepted: None },
            leader: None,
            prepared_by: BTreeSet::new(),
            reports: BTreeMap::new(),
            proposal: None,
            proposals_sent: 0,
            acceptances: BTreeMap::new(),
            flooded: BTreeSet::new(),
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

    pub(crate) fn is_running(&self) -> bool {
        self.instance.is_some()
    }

    pub(crate) fn is_left_out(&self) -> bool {
        self.left_out.is_some()
    }

    /// Marks `rank` as permanently absent. If that is this rank, `why` gives the reason.
    pub(crate) fn mark_absent(&mut self, rank: u32, why: impl FnOnce() -> String) {
        if rank == self.rank {
            self.withdraw(|| LeftOut::ByOthers(why()));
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
        let leaders = self.instance.take().into_iter().flat_map(|instance| instance.prepared_by);
        for rank in leaders.chain(self.early.drain(..).map(|(from, _)| from)) {
            self.outbox.push((rank, (self.decided, MsgKind::Withdraw)));
        }
    }

    /// The instance, if this rank leads it and has been without a quorum for `limit`.
    fn without_quorum_for(&self, limit: Duration) -> Option<&Instance> {
        self.instance.as_ref().filter(|instance| instance.lacks_quorum && instance.waited >= limit)
    }

    /// Marks the ranks that this side excluded as non-voting, after `limit` without a quorum.
    pub(crate) fn mark_excluded_non_voting_after(&mut self, limit: Duration) {
        let Some(instance) = self.without_quorum_for(limit) else { return };
        let reports = Vec::from_iter(instance.reports_of_present(&self.absent));
        let is_excluded = |index: usize| reports.iter().any(|report| report.excluded.has(index));
        let indices = (0..instance.ranks.len()).filter(|index| is_excluded(*index));
        for rank in Vec::from_iter(indices.map(|index| instance.ranks[index])) {
            self.mark_non_voting(rank);
        }
    }

    /// Gives up for this leader's side, if it has been without a quorum for `limit`.
    pub(crate) fn give_up_after(&mut self, limit: Duration) {
        let Some(instance) = self.without_quorum_for(limit) else { return };
        let present = self.others().count() + 1;
        let maybe_alive = RankSet::of(&instance.ranks, |rank| self.may_be_alive(rank));
        let left_out = instance.outnumbered(present, &maybe_alive);
        self.tell_others(MsgKind::Outnumbered { present, maybe_alive });
        self.withdraw(|| left_out);
    }

    /// Adds `time` to the wait, and returns the total wait and the ranks that are awaited.
    ///
    /// A follower that has had `Prepare` counts its wait at half speed, because its leader is alive
    /// and may spend a whole timeout waiting for a late rank.
    pub(crate) fn add_elapsed(&mut self, time: Duration) -> Option<(Duration, Vec<u32>)> {
        let instance = self.instance.as_mut()?;
        instance.waited += time;
        let leader = instance.ranks[instance.leader?];
        let waited = instance.waited;
        if leader == self.rank {
            return Some((waited, self.awaited().collect()));
        }
        Some((waited / (1 + u32::from(instance.prepared_by.contains(&leader))), vec![leader]))
    }

    pub(crate) fn receive(&mut self, from: u32, (number, kind): AgreementMsg) {
        if matches!(kind, MsgKind::Withdraw) {
            return self.mark_non_voting(from);
        }

        // The sender is still in an instance that this rank has decided, so give it the decision.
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

        // Keep the message if this rank has not entered its instance yet.
        let Some(instance) = self.instance.as_mut().filter(|_| number == self.decided) else {
            return self.early.push((from, (number, kind)));
        };

        // A proposal counts only from the leader that this rank follows now.
        let leader = instance.leader.filter(|&index| instance.ranks[index] == from);
        match (kind, leader) {
            (MsgKind::Commit(proposal), _) => return self.decide(proposal),
            (MsgKind::Prepare, _) => drop(instance.prepared_by.insert(from)),
            (MsgKind::Report(report), _) => drop(instance.reports.insert(from, report)),
            (MsgKind::Accept, _) => *instance.acceptances.entry(from).or_default() += 1,
            (MsgKind::Propose(proposal), Some(index)) => {
                instance.own_report.accepted = Some((index, proposal));
                self.outbox.push((from, (number, MsgKind::Accept)));
            }
            (MsgKind::Outnumbered { present, maybe_alive }, Some(_)) => {
                let left_out = instance.outnumbered(present, &maybe_alive);
                return self.withdraw(|| left_out);
            }
            (MsgKind::Propose(_) | MsgKind::Outnumbered { .. } | MsgKind::Withdraw, _) => {}
        }
        if leader.is_some() {
            instance.waited = Duration::ZERO;
        }
        self.advance();
    }

    /// The other ranks that are not absent.
    fn others(&self) -> impl Iterator<Item = u32> {
        let ranks = self.instance.iter().flat_map(|instance| instance.ranks.iter().copied());
        ranks.filter(|rank| *rank != self.rank && !self.absent.contains(rank))
    }

    /// The ranks that this rank, as leader, has yet to hear from in the current phase.
    fn awaited(&self) -> impl Iterator<Item = u32> {
        self.others().filter(|rank| match &self.instance {
            Some(Instance { proposal: None, reports, .. }) => !reports.contains_key(rank),
            Some(Instance { acceptances, proposals_sent, .. }) => {
                acceptances.get(rank) != Some(proposals_sent)
            }
            None => false,
        })
    }

    /// Whether `rank` is absent, and may be alive on another side.
    fn may_be_alive(&self, rank: &u32) -> bool {
        self.absent.contains(rank) && !self.non_voting.contains(rank)
    }

    fn has_quorum(&self, ranks: &[u32]) -> bool {
        let mut counted = ranks.iter().filter(|rank| !self.non_voting.contains(rank));
        let maybe_alive = ranks.iter().filter(|rank| self.may_be_alive(rank)).count();
        let present = counted.clone().count() - maybe_alive;
        present > maybe_alive || present == maybe_alive && counted.next() == Some(&self.rank)
    }

    fn tell_others(&mut self, kind: MsgKind) {
        let messages = Vec::from_iter(self.others().map(|to| (to, (self.decided, kind.clone()))));
        self.outbox.extend(messages);
    }

    /// Follows the current leader, and takes every step that this rank can take as leader.
    fn advance(&mut self) {
        let Some(instance) = &mut self.instance else { return };
        let index = instance.ranks.iter().position(|rank| !self.absent.contains(rank));
        let Some(leader) = index.map(|index| instance.ranks[index]) else { return };

        // A new leader restarts the first phase.
        if std::mem::replace(&mut instance.leader, index) != index {
            instance.waited = Duration::ZERO;
            if leader == self.rank {
                self.tell_others(MsgKind::Prepare);
            } else {
                self.outbox
                    .push((leader, (self.decided, MsgKind::Report(instance.own_report.clone()))));
            }
        }
        while leader == self.rank && self.awaited().next().is_none() && self.lead() {}
    }

    /// Takes the leader's next step, now that all present ranks have answered. Returns whether
    /// another step may be possible at once.
    fn lead(&mut self) -> bool {
        let Some(ranks) = self.instance.as_ref().map(|instance| instance.ranks.clone()) else {
            return false;
        };
        let maybe_alive =
            Vec::from_iter(ranks.iter().copied().filter(|rank| self.may_be_alive(rank)));
        let has_quorum = self.has_quorum(&ranks);
        let Some(instance) = &mut self.instance else { return false };

        // Tell the whole job about absent ranks that may be alive, so that they can withdraw.
        let flooded = self.left_out_to_flood.len();
        self.left_out_to_flood
            .extend(maybe_alive.iter().filter(|rank| instance.flooded.insert(**rank)));
        let has_new_left_out = self.left_out_to_flood.len() > flooded;

        if instance.needs_quorum && !has_quorum {
            // Send `Prepare` to the absent ranks too. One that is reachable withdraws, and one that
            // has ended is detected. Both bring a quorum nearer. The present ranks learn that their
            // leader is alive.
            let is_first = !std::mem::replace(&mut instance.lacks_quorum, true);
            if is_first || has_new_left_out {
                instance.waited = Duration::ZERO;
                let prepares =
                    maybe_alive.into_iter().map(|to| (to, (self.decided, MsgKind::Prepare)));
                self.outbox.extend(prepares);
                self.tell_others(MsgKind::Prepare);
            }
            return false;
        }
        instance.lacks_quorum = false;

        // If there is a proposal, all present ranks have now accepted it, so commit (phase 3). But
        // if more ranks have just been flooded as left out, propose again first, so that every
        // present rank has forwarded that news before it decides. Otherwise a rank that is left
        // out could see the others exit, stop counting them, and gain a quorum of its own.
        if let Some(proposal) = instance.proposal.clone().filter(|_| !has_new_left_out) {
            self.tell_others(MsgKind::Commit(proposal.clone()));
            self.decide(proposal);
            return false;
        }

        // Make the proposal, or repeat it (phase 2).
        let proposal = instance.proposal.take().unwrap_or_else(|| instance.proposal(&self.absent));
        instance.proposal = Some(proposal.clone());
        instance.proposals_sent += 1;
        instance.waited = Duration::ZERO;
        self.tell_others(MsgKind::Propose(proposal));
        true
    }

    fn decide(&mut self, proposal: Proposal) {
        let Some(instance) = self.instance.take() else { return };
        // Ranks that chose this rank as their leader or follower may get no other commit.
        for &rank in instance.reports.keys().chain(&instance.prepared_by) {
            self.outbox.push((rank, (self.decided, MsgKind::Commit(proposal.clone()))));
        }
        let mut ranks = Vec::new();
        for (index, &rank) in instance.ranks.iter().enumerate() {
            if proposal.present.has(index) {
                ranks.push(rank);
            } else {
                // The rank is not in this decision, so it can take part in no later instance.
                self.mark_absent(rank, || UNREACHABLE.into());
                self.mark_non_voting(rank);
            }
        }
        let is_in = ranks.contains(&self.rank);
        self.decision = is_in.then_some(Decision { ranks, all_joined: proposal.all_joined });
        self.decided += 1;
        self.last_decision = Some(proposal);
    }
}

impl Instance {
    /// The reports of the ranks that are not `absent`, this rank's own included.
    fn reports_of_present(&self, absent: &BTreeSet<u32>) -> impl Iterator<Item = &Report> {
        let heard = self.reports.iter().filter(|(rank, _)| !absent.contains(rank));
        heard.map(|(_, report)| report).chain([&self.own_report])
    }

    /// The proposal to make: the latest that any present rank has accepted, or else a new one.
    fn proposal(&self, absent: &BTreeSet<u32>) -> Proposal {
        let reports = Vec::from_iter(self.reports_of_present(absent));

        // The leader's index is Paxos's ballot number: leadership only moves to higher indices.
        let accepted = reports.iter().filter_map(|report| report.accepted.as_ref());
        if let Some((_, proposal)) = accepted.max_by_key(|(leader, _)| *leader) {
            return proposal.clone();
        }
        let all_joined = reports.iter().all(|report| report.joined);
        Proposal { present: RankSet::of(&self.ranks, |rank| !absent.contains(rank)), all_joined }
    }

    fn outnumbered(&self, present: usize, maybe_alive: &RankSet) -> LeftOut {
        let maybe_alive = (0..self.ranks.len()).filter(|index| maybe_alive.has(*index)).collect();
        LeftOut::Outnumbered { present, maybe_alive }
    }
}
