//! Agreements under arbitrary schedules, in which ranks die, leave and are left out at any moment.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

enum Item {
    AgreementMsg(AgreementMsg),
    /// The rank at the other end is absent.
    Absent,
    /// A leader's announcement that this rank is left out.
    Excluded(u32),
}

struct World {
    agreements: Vec<Agreement>,
    /// What is on its way from one rank to another.
    wires: BTreeMap<(u32, u32), VecDeque<Item>>,
    /// Losses that may overtake messages: the rank that has yet to hear, and the lost rank.
    pending_losses: Vec<(u32, u32)>,
    entered: BTreeSet<u32>,
    ended: BTreeSet<u32>,
    outcomes: BTreeMap<u32, Result<Decision, LeftOut>>,
    needs_quorum: bool,
}

impl World {
    fn new(size: u32, needs_quorum: bool) -> World {
        World {
            agreements: (0..size).map(Agreement::new).collect(),
            wires: BTreeMap::new(),
            pending_losses: Vec::new(),
            entered: BTreeSet::new(),
            ended: BTreeSet::new(),
            outcomes: BTreeMap::new(),
            needs_quorum,
        }
    }

    fn ranks(&self) -> std::ops::Range<u32> {
        0..self.agreements.len() as u32
    }

    fn act(&mut self, rank: u32, action: impl FnOnce(&mut Agreement)) {
        if !self.ended.contains(&rank) {
            let everyone = self.ranks();
            let agreement = &mut self.agreements[rank as usize];
            action(agreement);
            for excluded in agreement.left_out_to_flood.drain(..) {
                for to in everyone.clone().filter(|to| *to != rank) {
                    self.wires.entry((rank, to)).or_default().push_back(Item::Excluded(excluded));
                }
            }
            for (to, message) in agreement.outbox.drain(..) {
                self.wires.entry((rank, to)).or_default().push_back(Item::AgreementMsg(message));
            }
            if let Some(outcome) = agreement.take_outcome() {
                self.outcomes.entry(rank).or_insert(outcome);
            }
        }
    }

    fn enter(&mut self, rank: u32) {
        let ranks = self.ranks().collect();
        let needs_quorum = self.needs_quorum;
        if self.entered.insert(rank) {
            self.act(rank, |agreement| agreement.enter(ranks, &[], rank != 1, needs_quorum));
        }
    }

    fn distribute(&mut self, absent: u32) {
        self.pending_losses.extend(self.ranks().map(|hearer| (hearer, absent)));
    }

    /// Delivers one of the things that are on their way, and says whether there was any.
    fn deliver(&mut self, pick: usize) -> bool {
        self.wires.retain(|_, wire| !wire.is_empty());
        let Some(pick) = pick.checked_rem(self.wires.len() + self.pending_losses.len()) else {
            return false;
        };
        let ((from, to), item) = match pick.checked_sub(self.wires.len()) {
            Some(index) => {
                let (hearer, absent) = self.pending_losses.swap_remove(index);
                ((absent, hearer), Item::Absent)
            }
            None => {
                let (ends, wire) = self.wires.iter_mut().nth(pick).unwrap();
                (*ends, wire.pop_front().unwrap())
            }
        };
        self.act(to, |agreement| match item {
            Item::AgreementMsg(message) => agreement.receive(from, message),
            Item::Absent => agreement.mark_absent(from, String::new),
            Item::Excluded(rank) => agreement.mark_absent(rank, String::new),
        });
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn all_decide_alike_whichever_ranks_are_lost(
        size in 1..10_u32,
        moves in prop::collection::vec((0..64, any::<usize>()), 0..200),
    ) {
        let mut world = World::new(size, false);
        // The last rank is never lost, so the ranks do not fall into sides that each lose the
        // other.
        let mut lost = BTreeSet::new();
        for (kind, pick) in moves {
            let rank = (pick % size as usize) as u32;
            let first_living = world.ranks().find(|rank| !lost.contains(rank)).unwrap();
            match (kind, if kind == 0 { first_living } else { rank }) {
                (0..=2, rank) if rank + 1 < size => {
                    // A rank that is left out keeps running until it hears of that.
                    world.ended.extend((kind < 2).then_some(rank));
                    world.distribute(rank);
                    lost.insert(rank);
                }
                (3..=8, rank) if world.outcomes.contains_key(&rank) && world.ended.insert(rank) => {
                    if lost.contains(&rank) || rank + 1 == size {
                        world.ended.remove(&rank);
                        continue;
                    }
                    for to in world.ranks() {
                        world.wires.entry((rank, to)).or_default().push_back(Item::Absent);
                    }
                }
                (9..=24, rank) => world.enter(rank),
                _ => drop(world.deliver(pick)),
            }
        }
        world.ranks().for_each(|rank| world.enter(rank));
        for turn in 0.. {
            if !world.deliver(turn) {
                break;
            }
        }

        let decision = world.outcomes[&(size - 1)].clone().unwrap();
        for rank in world.ranks() {
            match world.outcomes.get(&rank) {
                Some(Ok(own)) => prop_assert_eq!(own, &decision),
                _ => prop_assert!(lost.contains(&rank)),
            }
        }
        prop_assert_eq!(decision.all_joined, !decision.ranks.contains(&1));
    }

    /// Any rank may lose any other at any moment, one way or both, and may never tell a third.
    #[test]
    fn under_any_partition_all_ranks_that_continue_have_one_decision(
        size in 2..8_u32,
        moves in prop::collection::vec((0..32, any::<usize>(), any::<u8>()), 0..200),
    ) {
        let mut world = World::new(size, true);
        let mut cuts = BTreeSet::new();
        let settling = (0..size as usize).map(|rank| (4, rank, 0));
        let settling = settling.chain((0..2000).map(|turn| (31, turn, 0)));
        for (kind, pick, side) in moves.into_iter().chain(settling) {
            let rank = (pick % size as usize) as u32;
            let is_in_side = |rank: u32| side >> rank & 1 == 1;
            let pairs = world.ranks().flat_map(|a| (0..size).map(move |b| (a, b)));
            let new_cuts = pairs.filter(|&(from, to)| match kind {
                0 => is_in_side(from) != is_in_side(to),
                1 => from == rank && to != rank && is_in_side(to),
                _ => false,
            });
            for (from, to) in Vec::from_iter(new_cuts) {
                world.pending_losses.extend(cuts.insert((from, to)).then_some((to, from)));
            }
            world.wires.retain(|ends, _| !cuts.contains(ends));
            match kind {
                2 => world.act(rank, |agreement| agreement.give_up_after(Duration::ZERO)),
                3..=10 => world.enter(rank),
                _ => drop(world.deliver(pick)),
            }
        }
        let decisions = Vec::from_iter(world.outcomes.values().flatten());
        prop_assert!(decisions.windows(2).all(|pair| pair[0] == pair[1]), "{decisions:?}");
    }
}

#[test]
fn a_leader_that_has_prepared_is_given_twice_as_long() {
    let mut agreement = Agreement::new(2);
    let second = Duration::from_secs(1);
    agreement.enter([0, 1, 2].into(), &[], true, true);
    assert_eq!(agreement.add_elapsed(second), Some((second, vec![0])));
    agreement.receive(0, (0, MsgKind::Prepare));
    assert_eq!(agreement.add_elapsed(second), Some((second / 2, vec![0])));
    agreement.mark_absent(0, String::new);
    assert_eq!(agreement.add_elapsed(second), Some((second, vec![1])));
}

/// What `rank` decides alone among `ranks`, when all others are absent and some are `non_voting`.
fn alone(rank: u32, ranks: &[u32], non_voting: &[u32]) -> Result<Vec<u32>, LeftOut> {
    let mut agreement = Agreement::new(rank);
    ranks
        .iter()
        .filter(|other| **other != rank)
        .for_each(|lost| agreement.mark_absent(*lost, String::new));
    agreement.enter(ranks.into(), &[], true, true);
    non_voting.iter().for_each(|rank| agreement.mark_non_voting(*rank));
    agreement.give_up_after(Duration::ZERO);
    agreement.take_outcome().unwrap().map(|decision| decision.ranks)
}

#[test]
fn a_tie_goes_to_the_first_rank_that_may_be_alive() {
    let outnumbered = |maybe_alive: &[usize]| {
        Err(LeftOut::Outnumbered { present: 1, maybe_alive: maybe_alive.into() })
    };
    assert_eq!(alone(7, &[7, 3], &[]), Ok(vec![7]));
    assert_eq!(alone(3, &[7, 3], &[]), outnumbered(&[0]));
    assert_eq!(alone(1, &[0, 1, 2], &[0]), Ok(vec![1]));
    assert_eq!(alone(2, &[0, 1, 2], &[0]), outnumbered(&[1]));
    assert_eq!(alone(0, &[0, 1, 2], &[]), outnumbered(&[1, 2]));
}

#[test]
fn ranks_that_one_agreement_left_out_do_not_count_in_the_next() {
    let mut agreement = Agreement::new(0);
    agreement.mark_absent(3, String::new);
    agreement.enter([0, 1, 2, 3].into(), &[], true, true);
    let proposal = Proposal { present: RankSet(vec![0b0011]), all_joined: true };
    agreement.receive(1, (0, MsgKind::Commit(proposal)));
    assert_eq!(agreement.take_outcome().unwrap().unwrap().ranks, [0, 1]);
    agreement.mark_absent(1, String::new);
    agreement.enter([0, 1, 2, 3].into(), &[], true, true);
    assert_eq!(agreement.take_outcome().unwrap().unwrap().ranks, [0]);
}

#[test]
fn ranks_that_a_follower_listed_stop_counting_once_they_have_had_time_to_answer() {
    let ranks = Arc::from([0, 1, 2, 3, 4]);
    let second = Duration::from_secs(1);
    let mut leader = Agreement::new(3);
    let mut follower = Agreement::new(4);
    for (agreement, excluded) in [(&mut leader, &[][..]), (&mut follower, &[0, 1, 2])] {
        (0..3).for_each(|rank| agreement.mark_absent(rank, String::new));
        agreement.enter(Arc::clone(&ranks), excluded, true, true);
    }
    let mut pass = |time| {
        leader.add_elapsed(time);
        leader.mark_excluded_non_voting_after(second);
        for _ in 0..4 {
            follower.outbox.drain(..).for_each(|(_, message)| leader.receive(4, message));
            let messages = leader.outbox.drain(..).filter(|(to, _)| *to == 4);
            messages.for_each(|(_, message)| follower.receive(3, message));
        }
        [leader.take_outcome(), follower.take_outcome()]
    };
    assert_eq!(pass(Duration::ZERO), [None, None]);
    assert_eq!(pass(second / 2), [None, None]);
    let decision = Some(Ok(Decision { ranks: vec![3, 4], all_joined: true }));
    assert_eq!(pass(second / 2), [decision.clone(), decision]);
}
