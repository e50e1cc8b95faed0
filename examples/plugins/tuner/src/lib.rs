//! A tuner for oxccl: an all-reduce runs on `ring` once each rank's share is large.

#![forbid(unsafe_code)]

use oxccl_sdk::{Collective, CommTuner, CommunicatorInfo, Cost, Plugin, Result, TunedCall, Tuner};

/// The plugin's name, as `oxccl info` and errors show it.
const NAME: &str = "large-rings";

const LARGE_SHARE_BYTES: usize = 64 << 10;

oxccl_sdk::plugin!(Plugin::new(NAME).tuner(|_host| Ok(Box::new(LargeRings))));

/// The tuner.
pub struct LargeRings;

impl Tuner for LargeRings {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommTuner>> {
        // Every rank must make the same edits, so nothing here depends on `communicator.rank`.
        Ok(Box::new(RingsFrom { bytes: LARGE_SHARE_BYTES * communicator.size() }))
    }
}

/// The tuner of one communicator.
struct RingsFrom {
    bytes: usize,
}

impl CommTuner for RingsFrom {
    fn tune(&self, call: &TunedCall<'_>, costs: &mut [Cost<'_>]) -> Result<()> {
        if call.call.collective == Collective::ALL_REDUCE && call.bytes() >= self.bytes {
            // The ring's own rows keep their costs, which choose its chunk size. If the table has
            // no ring, a row that costs infinity still runs.
            let others = costs.iter_mut().filter(|cost| cost.algorithm() != "ring");
            others.for_each(|cost| cost.seconds = f64::INFINITY);
        }
        Ok(())
    }
}

#[test]
fn it_passes_the_conformance_check() {
    oxccl_sdk::check::Check::linked(&ENTRY).assert();
}
