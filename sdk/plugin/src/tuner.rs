//! The traits for tuners.

use crate::{CommunicatorInfo, Cost, Result, TunedCall};

/// Changes which algorithm a call gets. All ranks of a job must have the same tuners.
pub trait Tuner: Send + Sync {
    /// Starts tuning a new communicator. After an error, the communicator's collectives fail.
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommTuner>>;
}

/// A tuner for one communicator, which drops it when it ends.
pub trait CommTuner: Send + Sync {
    /// Edits the [`seconds`](Cost::seconds) of any of a call's `costs`. The table has a row for
    /// each algorithm that supports the call, with each chunk size and protocol. The cheapest row
    /// that may run is chosen, and on a tie the first.
    ///
    /// Plans are cached, so this is not asked about every call, and ranks may be asked at different
    /// times. The edits must therefore depend on nothing but `call`, `costs` and what all ranks
    /// share. If ranks choose differently, the call fails with a mismatch. An error fails it too.
    fn tune(&self, call: &TunedCall<'_>, costs: &mut [Cost<'_>]) -> Result<()>;
}
