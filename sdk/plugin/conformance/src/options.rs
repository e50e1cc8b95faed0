//! The user's choices for a check.

use std::time::Duration;

/// The sizes and time limits of a check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How long a call may take, or a transfer may go without progress. The default is 10 seconds.
    pub patience: Duration,
    /// Bytes in the largest message or buffer, from 4 KiB to 4 GiB. The default is 64 MiB.
    pub largest: usize,
    /// How many connections are open at once, from 2 to 4,096. The default is 64.
    pub connections: usize,
    /// The numbers of ranks for which `algorithm.ranks` proves plans, however long that takes. Each
    /// is at most 4,096. By default it takes samples up to 1,024, as far as they are quick.
    pub ranks: Vec<usize>,
    /// The only rules to try, such as `net.order`, or groups of them, such as `net`. The default
    /// is all.
    pub rules: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        let patience = Duration::from_secs(10);
        Self { patience, largest: 64 << 20, connections: 64, ranks: Vec::new(), rules: Vec::new() }
    }
}
