//! Pairs up the ranks. Every rank computes each round's pairs by itself.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Pairing {
    Random,
    /// Ranks pair with their mirror image around a point that moves each round.
    Shift,
    /// Rank `r` of the first half pairs with rank `r` of the second half.
    Bisection,
    /// A round-robin tournament.
    All,
}

impl FromStr for Pairing {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = [Self::Random, Self::Shift, Self::Bisection, Self::All].into_iter();
        all.find(|&one| text == (one as u8).to_string() || text.eq_ignore_ascii_case(one.name()))
            .ok_or_else(|| "expected 0 or random, 1 or shift, 2 or bisection, or 3 or all".into())
    }
}

impl Pairing {
    pub(crate) fn name(self) -> &'static str {
        ["random", "shift", "bisection", "all"][self as usize]
    }

    /// The peer of `rank` in a round, which is counted from 0. A rank that is its own peer is idle
    /// in that round.
    pub(crate) fn peer(self, seed: i64, round: u64, rank: usize, ranks: usize) -> usize {
        let mirror =
            |sum: u64, circle: usize| ((sum % circle as u64) as usize + circle - rank) % circle;
        match self {
            Self::Random => {
                let mut order = Vec::from_iter(0..ranks);
                let seed = fastrand::Rng::with_seed(seed as u64).u64(..) ^ round;
                fastrand::Rng::with_seed(seed).fork().shuffle(&mut order);
                let place = order.iter().position(|&other| other == rank);
                place.and_then(|place| order.get(place ^ 1)).map_or(rank, |&peer| peer)
            }
            Self::Shift => mirror(round + 1, ranks),
            Self::Bisection if rank < ranks / 2 * 2 => (rank + ranks / 2) % (ranks / 2 * 2),
            Self::Bisection => rank,
            // The circle method: on a circle of odd length, one rank in each round is its own
            // mirror image. If the number of ranks is even, that rank pairs with the last rank,
            // which is not on the circle.
            Self::All => {
                let circle = (ranks - 1) | 1;
                let unpaired = (round % circle as u64) as usize;
                match rank {
                    _ if rank == circle => unpaired,
                    _ if rank == unpaired && circle < ranks => circle,
                    _ => mirror(2 * unpaired as u64, circle),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::Pairing::{self, All, Bisection, Random, Shift};

    fn peers(pairing: Pairing, seed: i64, round: u64, ranks: usize) -> Vec<usize> {
        (0..ranks).map(|rank| pairing.peer(seed, round, rank, ranks)).collect()
    }

    fn pairs_met(pairing: Pairing, rounds: usize, ranks: usize) -> usize {
        let rounds = (0..rounds as u64).map(|round| peers(pairing, 0, round, ranks));
        let pairs = rounds.flat_map(|peers| peers.into_iter().enumerate());
        pairs.filter(|(rank, peer)| rank < peer).collect::<BTreeSet<_>>().len()
    }

    #[test]
    fn peers_choose_each_other_and_few_sit_out() {
        for pairing in [Random, Shift, Bisection, All] {
            for (ranks, round) in (2..20).flat_map(|ranks| (0..40).map(move |round| (ranks, round)))
            {
                let peers = peers(pairing, 5, round, ranks);
                assert!((0..ranks).all(|rank| peers[peers[rank]] == rank), "{pairing:?} {peers:?}");
                let idle = (0..ranks).filter(|&rank| peers[rank] == rank).count();
                assert!(
                    idle == ranks % 2 || pairing == Shift && idle == 2,
                    "{pairing:?} {peers:?}"
                );
            }
        }
    }

    #[test]
    fn shift_and_bisection_are_those_of_hp2p() {
        assert_eq!(peers(Shift, 0, 0, 6), [1, 0, 5, 4, 3, 2]);
        assert_eq!(peers(Shift, 0, 1, 6), [2, 1, 0, 5, 4, 3]);
        assert_eq!(peers(Bisection, 0, 9, 7), [3, 4, 5, 0, 1, 2, 6]);
    }

    #[test]
    fn all_meets_every_pair_in_the_fewest_rounds() {
        for ranks in 2..40 {
            let pairs = ranks * (ranks - 1) / 2;
            assert_eq!(pairs_met(All, pairs / (ranks / 2), ranks), pairs);
        }
    }

    #[test]
    fn random_rounds_follow_the_seed_and_reach_every_pair() {
        assert_ne!(peers(Random, 1, 0, 30), peers(Random, 2, 0, 30));
        assert_eq!(pairs_met(Random, 100, 9), 36);
    }
}
