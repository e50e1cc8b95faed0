//! [`Attempt`], which says which connections the two ends of a link are to make.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::paths::PathSet;

/// The most connections that carry a link's frames, unless it has more rails.
const MAX_FLOWS: usize = 64;

/// Identifies one attempt to connect a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub(super) number: u64,
    /// How many times the link has taken lost paths back. Between two such times, `lost` only grows.
    /// In a trial, it is the trial's number.
    returns: u64,
    /// The paths that are given up.
    pub(super) lost: PathSet,
    /// The least number of connections for frames, on an IP network.
    flows: usize,
    /// Whether the connections only test some lost paths, while the link keeps running.
    pub(super) is_trial: bool,
}

impl Attempt {
    pub(super) fn flows(self) -> usize {
        self.flows.clamp(1, MAX_FLOWS)
    }

    /// This attempt with at least `flows` connections for frames.
    pub(super) fn with_flows(self, flows: usize) -> Self {
        Self { flows: self.flows.max(flows), ..self }
    }

    /// The next attempt, which also gives up the paths `to_drop`.
    pub(super) fn next(self, to_drop: PathSet) -> Self {
        Self { number: self.number.saturating_add(1), lost: self.lost | to_drop, ..self }
    }

    /// This attempt, but taking the `working` paths back.
    pub(super) fn regaining(self, working: PathSet) -> Self {
        Self { returns: self.returns + 1, lost: self.lost & !working, ..self }
    }

    /// Trial number `serial` of the paths `tried`, while the link is up on this attempt.
    pub(super) fn trial(self, serial: u64, tried: PathSet) -> Self {
        Self { number: self.number, returns: serial, lost: !tried, flows: 0, is_trial: true }
    }

    /// The attempt on which two ranks converge, if one is on this attempt and one on `other`.
    pub(super) fn merged(self, other: Self) -> Self {
        let (returns, lost) = match self.returns.cmp(&other.returns) {
            Ordering::Less => (other.returns, other.lost),
            Ordering::Equal => (self.returns, self.lost | other.lost),
            Ordering::Greater => (self.returns, self.lost),
        };
        Self { number: self.number.max(other.number), returns, lost, ..self }
            .with_flows(other.flows)
    }

    pub(super) fn to_words(self) -> [u64; 6] {
        let Self { number, returns, lost, flows, is_trial } = self;
        [number, returns, lost as u64, (lost >> 64) as u64, flows as u64, is_trial.into()]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn two_ranks_converge_in_one_exchange(
            sides in prop::array::uniform2((0..3_u64, 0..3_u64, 0..8_u128, 0..3_usize)),
        ) {
            let [a, b] = sides.map(|(number, returns, lost, flows)| {
                Attempt { number, returns, lost, flows, is_trial: false }
            });
            let merged = a.merged(b);
            prop_assert_eq!([b.merged(a), merged.merged(a), merged.merged(b)], [merged; 3]);
        }
    }
}
