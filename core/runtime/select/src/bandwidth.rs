//! The speed that the network adapters of a job claim.

use oxccl_abi::LinkCost;

/// Bytes a second that can be sent to other hosts, by what the adapters report.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NominalBandwidth {
    /// By all the ranks of a host together.
    pub host: f64,
    /// By one rank, over its own rails.
    pub rank: f64,
}

impl NominalBandwidth {
    /// What is assumed if the adapters report no speed.
    pub const TYPICAL: Self =
        Self { host: LinkCost::NETWORK.bandwidth, rank: LinkCost::NETWORK.bandwidth };

    /// Both figures in kB/s, as a number whose minimum over a job is that of the slowest rank of
    /// the slowest host.
    pub fn to_key(self) -> u64 {
        let kilobytes = |bytes: f64| u64::from(((bytes / 1e3).round() as u32).max(1));
        kilobytes(self.host) << 32 | kilobytes(self.rank)
    }

    /// The inverse of [`Self::to_key`].
    pub fn from_key(key: u64) -> Self {
        let [host, rank] = [(key >> 32) as u32, key as u32].map(|it| f64::from(it) * 1e3);
        Self { host, rank }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_key_is_that_of_the_slowest_rank_of_the_slowest_host() {
        let all = [(380e9, 47.5e9), (190e9, 95e9), (190e9, 47.5e9), (1e15, 118.75e6)]
            .map(|(host, rank)| NominalBandwidth { host, rank });
        let least = all.map(NominalBandwidth::to_key).into_iter().min().unwrap();
        assert_eq!(NominalBandwidth::from_key(least), all[2]);
    }
}
