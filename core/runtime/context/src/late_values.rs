//! What ranks compare or combine once their networks have started.

use oxccl_bootstrap::Job;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, plugins::CHOICE_LIMITS};

/// The least and the greatest value that any rank has for a setting, each with the lowest rank
/// that has it.
#[derive(Serialize, Deserialize)]
struct Extremes([(String, u32); 2]);

impl Extremes {
    fn merged(self, Self([other_least, other_greatest]): Self) -> Self {
        let Self([least, greatest]) = self;
        let is_greater = (&other_greatest.0, greatest.1) > (&greatest.0, other_greatest.1);
        Self([least.min(other_least), if is_greater { other_greatest } else { greatest }])
    }
}

/// One rank's values, or those of several ranks merged.
#[derive(Serialize, Deserialize)]
pub(crate) struct LateValues {
    /// The lowest key of a host's bandwidth, the lowest vote on sharing memory, and the fewest
    /// threads.
    pub(crate) minima: [u64; 3],
    /// In the order of [`CHOICE_LIMITS`].
    choice_limits: [Extremes; 2],
}

impl LateValues {
    pub(crate) fn new(rank: u32, minima: [u64; 3], choice_limits: [String; 2]) -> Self {
        let own = |value: String| Extremes([(value.clone(), rank), (value, rank)]);
        Self { minima, choice_limits: choice_limits.map(own) }
    }

    pub(crate) fn merged(self, other: Self) -> Self {
        let minima = [0, 1, 2].map(|index| self.minima[index].min(other.minima[index]));
        let ([algo, proto], [other_algo, other_proto]) = (self.choice_limits, other.choice_limits);
        Self { minima, choice_limits: [algo.merged(other_algo), proto.merged(other_proto)] }
    }

    /// Fails if two ranks of `job` differ in a setting.
    pub(crate) fn check_agreement(&self, job: &Job) -> Result<()> {
        for (setting, Extremes(pair)) in CHOICE_LIMITS.into_iter().zip(&self.choice_limits) {
            if pair[0].0 == pair[1].0 {
                continue;
            }
            let mut pair = pair.each_ref();
            pair.sort_by_key(|(_, rank)| *rank);
            let host = |rank: u32| job.ranks().get(rank as usize).map(|it| it.host_name.clone());
            return Err(Error::from_bootstrap(oxccl_bootstrap::Error::Disagreement {
                setting: setting.into(),
                ranks: pair.map(|(_, rank)| *rank),
                hosts: pair.map(|(_, rank)| host(*rank).unwrap_or_default()).into(),
                values: pair.map(|(value, _)| format!("\"{value}\"")).into(),
            }));
        }
        Ok(())
    }
}
