//! Councils under arbitrary schedules, in which ranks die, leave and are left out at any moment.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

enum Item {
    Letter(Letter),
    /// The rank at the other end is absent.
    Absent,
    /// A leader's announcement that this rank is left out.
    Excluded(u32),
}

struct World {
    councils: Vec<Council>,
    /// What is on its way from one rank to another.
    wires: BTreeMap<(u32, u32), VecDeque<Item>>,
    /// News that may overtake letters: who has yet to hear of whom.
    rumours: Vec<(u32, u32)>,
    entered: BTreeSet<u32>,
    ended: BTreeSet<u32>,
    outcomes: BTreeMap<u32, Result<Accord, LeftOut>>,
    needs_quorum: bool,
}

impl World {
    fn new(size: u32, needs_quorum: bool) -> World {
        World {
            councils: (0..size).map(Council::new).collect(),
            wires: BTreeMap::new(),
            rumours: Vec::new(),
            entered: BTreeSet::new(),
            ended: BTreeSet::new(),
            outcomes: BTreeMap::new(),
            needs_quorum,
        }
    }

    fn ranks(&self) -> std::ops::Range<u32> {
        0..self.councils.len() as u32
    }

    fn act(&mut self, rank: u32, action: impl FnOnce(&mut Council)) {
        if !self.ended.contains(&rank) {
            let (everyone, council) = (self.ranks(), &mut self.councils[rank as usize]);
            action(council);
            for excluded in council.exclusions.drain(..) {
                for to in everyone.clone().filter(|to| *to != rank) {
                    self.wires.entry((rank, to)).or_default().push_back(Item::Excluded(excluded));
                }
            }
            for (to, letter) in council.outbox.drain(..) {
                self.wires.entry((rank, to)).or_default().push_back(Item::Letter(letter));
            }
            if let Some(outcome) = council.take_outcome() {
                self.outcomes.entry(rank).or_insert(outcome);
            }
        }
    }

    fn enter(&mut self, rank: u32) {
        let ranks = self.ranks().collect();
        let needs_quorum = self.needs_quorum;
        if self.entered.insert(rank) {
            self.act(rank, |council| council.enter(ranks, &[], rank != 1, needs_quorum));
        }
    }

    fn spread(&mut self, absent: u32) {
        self.rumours.extend(self.ranks().map(|hearer| (hearer, absent)));
    }

    /// Delivers one of the things that are on their way, and says whether there was any.
    fn deliver(&mut self, pick: usize) -> bool {
        self.wires.retain(|_, wire| !wire.is_empty());
        let Some(pick) = pick.checked_rem(self.wires.len() + self.rumours.len()) else {
            return false;
        };
        let ((from, to), item) = match pick.checked_sub(self.wires.len()) {
            Some(index) => {
                let (hearer, absent) = self.rumours.swap_remove(index);
                ((absent, hearer), Item::Absent)
            }
            None => {
                let (ends, wire) = self.wires.iter_mut().nth(pick).unwrap();
                (*ends, wire.pop_front().unwrap())
            }
        };
        self.act(to, |council| match item {
            Item::Letter(letter) => council.receive(from, letter),
            Item::Absent => council.lose(from, String::new),
            Item::Excluded(rank) => council.lose(rank, String::new),
        });
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn all_conclude_alike_whoever_goes_and_when(
        size in 1..10_u32,
        moves in prop::collection::vec((0..64, any::<usize>()), 0..200),
    ) {
        let mut world = World::new(size, false);
        // The last rank is never lost, so the ranks do not fall into sides that each lose the other.
        let mut lost = BTreeSet::new();
        for (kind, pick) in moves {
            let rank = (pick % size as usize) as u32;
            let first_living = world.ranks().find(|rank| !lost.contains(rank)).unwrap();
            match (kind, if kind == 0 { first_living } else { rank }) {
                (0..=2, rank) if rank + 1 < size => {
                    // One that is left out runs on until it hears of it.
                    world.ended.extend((kind < 2).then_some(rank));
                    world.spread(rank);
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

        let accord = world.outcomes[&(size - 1)].clone().unwrap();
        for rank in world.ranks() {
            match world.outcomes.get(&rank) {
                Some(Ok(own)) => prop_assert_eq!(own, &accord),
                _ => prop_assert!(lost.contains(&rank)),
            }
        }
        prop_assert_eq!(accord.unanimous, !accord.ranks.contains(&1));
    }

    /// Any rank may lose any other at any moment, one way or both, and may never tell a third.
    #[test]
    fn however_the_ranks_are_cut_apart_all_that_carry_on_have_one_accord(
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
                world.rumours.extend(cuts.insert((from, to)).then_some((to, from)));
            }
            world.wires.retain(|ends, _| !cuts.contains(ends));
            match kind {
                2 => world.act(rank, |council| council.give_up_after(Duration::ZERO)),
                3..=10 => world.enter(rank),
                _ => drop(world.deliver(pick)),
            }
        }
        let accords = Vec::from_iter(world.outcomes.values().flatten());
        prop_assert!(accords.windows(2).all(|pair| pair[0] == pair[1]), "{accords:?}");
    }
}

#[test]
fn a_leader_that_has_come_is_given_twice_as_long() {
    let (mut council, second) = (Council::new(2), Duration::from_secs(1));
    council.enter([0, 1, 2].into(), &[], true, true);
    assert_eq!(council.wait(second), Some((second, vec![0])));
    council.receive(0, (0, Step::Summon));
    assert_eq!(council.wait(second), Some((second / 2, vec![0])));
    council.lose(0, String::new);
    assert_eq!(council.wait(second), Some((second, vec![1])));
}

/// What `rank` concludes alone among `ranks`, once it has `discounted` some and lost the others.
fn alone(rank: u32, ranks: &[u32], discounted: &[u32]) -> Result<Vec<u32>, LeftOut> {
    let mut council = Council::new(rank);
    ranks.iter().filter(|other| **other != rank).for_each(|lost| council.lose(*lost, String::new));
    council.enter(ranks.into(), &[], true, true);
    discounted.iter().for_each(|rank| council.discount(*rank));
    council.give_up_after(Duration::ZERO);
    council.take_outcome().unwrap().map(|accord| accord.ranks)
}

#[test]
fn a_tie_goes_to_the_first_rank_that_may_be_alive() {
    let outnumbered =
        |unknown: &[usize]| Err(LeftOut::Outnumbered { present: 1, unknown: unknown.into() });
    assert_eq!(alone(7, &[7, 3], &[]), Ok(vec![7]));
    assert_eq!(alone(3, &[7, 3], &[]), outnumbered(&[0]));
    assert_eq!(alone(1, &[0, 1, 2], &[0]), Ok(vec![1]));
    assert_eq!(alone(2, &[0, 1, 2], &[0]), outnumbered(&[1]));
    assert_eq!(alone(0, &[0, 1, 2], &[]), outnumbered(&[1, 2]));
}

#[test]
fn ranks_that_one_agreement_left_out_do_not_count_in_the_next() {
    let mut council = Council::new(0);
    council.lose(3, String::new);
    council.enter([0, 1, 2, 3].into(), &[], true, true);
    let motion = Motion { present: Places(vec![0b0011]), unanimous: true };
    council.receive(1, (0, Step::Commit(motion)));
    assert_eq!(council.take_outcome().unwrap().unwrap().ranks, [0, 1]);
    council.lose(1, String::new);
    council.enter([0, 1, 2, 3].into(), &[], true, true);
    assert_eq!(council.take_outcome().unwrap().unwrap().ranks, [0]);
}

#[test]
fn ranks_that_a_follower_listed_stop_counting_once_they_have_had_time_to_answer() {
    let (ranks, second) = (Arc::from([0, 1, 2, 3, 4]), Duration::from_secs(1));
    let (mut leader, mut follower) = (Council::new(3), Council::new(4));
    for (council, listed) in [(&mut leader, &[][..]), (&mut follower, &[0, 1, 2])] {
        (0..3).for_each(|rank| council.lose(rank, String::new));
        council.enter(Arc::clone(&ranks), listed, true, true);
    }
    let mut pass = |time| {
        leader.wait(time);
        leader.discount_listed_after(second);
        for _ in 0..4 {
            follower.outbox.drain(..).for_each(|(_, letter)| leader.receive(4, letter));
            let letters = leader.outbox.drain(..).filter(|(to, _)| *to == 4);
            letters.for_each(|(_, letter)| follower.receive(3, letter));
        }
        [leader.take_outcome(), follower.take_outcome()]
    };
    assert_eq!(pass(Duration::ZERO), [None, None]);
    assert_eq!(pass(second / 2), [None, None]);
    let accord = Some(Ok(Accord { ranks: vec![3, 4], unanimous: true }));
    assert_eq!(pass(second / 2), [accord.clone(), accord]);
}
