//! Councils under arbitrary schedules, in which ranks die, leave and are left out at any moment.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

enum Item {
    Letter(Letter),
    /// The rank at the other end is absent.
    Absent,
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
}

impl World {
    fn ranks(&self) -> std::ops::Range<u32> {
        0..self.councils.len() as u32
    }

    fn act(&mut self, rank: u32, action: impl FnOnce(&mut Council)) {
        if !self.ended.contains(&rank) {
            let council = &mut self.councils[rank as usize];
            action(council);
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
        if self.entered.insert(rank) {
            self.act(rank, |council| council.enter(ranks, rank != 1));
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
        let mut world = World {
            councils: (0..size).map(Council::new).collect(),
            wires: BTreeMap::new(),
            rumours: Vec::new(),
            entered: BTreeSet::new(),
            ended: BTreeSet::new(),
            outcomes: BTreeMap::new(),
        };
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
}

#[test]
fn a_leader_that_has_come_is_given_twice_as_long() {
    let (mut council, second) = (Council::new(2), Duration::from_secs(1));
    council.enter([0, 1, 2].into(), true);
    assert_eq!(council.wait(second), Some((second, vec![0])));
    council.receive(0, (0, Step::Summon));
    assert_eq!(council.wait(second), Some((second / 2, vec![0])));
    council.lose(0, String::new);
    assert_eq!(council.wait(second), Some((second, vec![1])));
}
