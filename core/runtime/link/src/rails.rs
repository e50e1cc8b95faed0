//! Which of its host's adapters a rank uses with each peer.
//!
//! Clusters often cable the ith adapter of every host to one switch, and route slowly between those
//! switches, or not at all. So two ranks on like hosts use the same adapters, even if that takes
//! one of them past its nearest.

use serde::{Deserialize, Serialize};

/// A rank's rails on one network. Adapters are named by their positions in the network's list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rails {
    /// The equally good adapters that are nearest to the rank, in order. There is at least one.
    pub nearest: Vec<usize>,
    /// The position among a link's rails at which this rank starts, so that the ranks of a host
    /// spread over them.
    pub first: usize,
    /// The speed of each of the host's adapters. Hosts with the same list count as cabled alike.
    pub speeds: Vec<u64>,
    /// Whether the user has said that any adapter may be paired with any other.
    pub may_cross: bool,
}

impl Rails {
    /// The adapters that this rank uses with a `peer`. Exactly one of the two ranks `leads`.
    pub fn toward(&self, peer: &Self, leads: bool) -> Vec<usize> {
        if self.speeds != peer.speeds || self.may_cross && peer.may_cross {
            return self.nearest.clone();
        }
        let is_own = |adapter: &&usize| **adapter < self.speeds.len();
        let common = self.nearest.iter().filter(|adapter| peer.nearest.contains(adapter));
        let leaders = if leads { &self.nearest } else { &peer.nearest }.iter().filter(is_own);
        let mut choices = [Vec::from_iter(common.copied()), leaders.copied().collect()].into_iter();
        choices.find(|rails| !rails.is_empty()).unwrap_or_else(|| self.nearest.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rails(nearest: &[usize]) -> Rails {
        Rails { nearest: nearest.into(), first: 0, speeds: vec![400_000; 8], may_cross: false }
    }

    fn pair(leader: &Rails, other: &Rails) -> [Vec<usize>; 2] {
        [leader.toward(other, true), other.toward(leader, false)]
    }

    #[test]
    fn like_hosts_use_the_adapters_that_both_ranks_are_near_or_else_the_leaders() {
        assert_eq!(pair(&rails(&[0, 1, 2, 3]), &rails(&[2, 3, 4])), [[2, 3], [2, 3]]);
        assert_eq!(pair(&rails(&[7]), &rails(&[0, 1])), [[7], [7]]);
    }

    #[test]
    fn unlike_hosts_and_ranks_that_both_may_cross_use_their_nearest() {
        let smaller = Rails { speeds: vec![400_000; 4], ..rails(&[0]) };
        assert_eq!(pair(&rails(&[7]), &smaller), [[7], [0]]);
        let [last, first] = [7, 0].map(|nearest| Rails { may_cross: true, ..rails(&[nearest]) });
        assert_eq!(pair(&last, &first), [[7], [0]]);
        assert_eq!(pair(&last, &rails(&[0])), [[7], [7]]);
    }
}
