//! The `nccl-tuner` plugin: runs an unmodified NCCL tuner plugin as a [`Tuner`].
//!
//! NCCL's tuner edits a table of NCCL's algorithms and protocols. Only the rows of the algorithms
//! that oxccl shares are offered. `docs/nccl-plugins.md` has the rules.

mod instance;

use std::ffi::c_int;

use oxccl_nccl_abi::Logger;
use oxccl_nccl_loader::NcclKind;
use oxccl_sdk::{
    Collective, CommTuner, CommunicatorInfo, Cost, Host, Plugin, Result, TunedCall, Tuner,
};

use crate::instance::{CostTable, IGNORED, TunerInstance, TunerTable};

/// The name of this plugin.
pub const NAME: &str = "nccl-tuner";

const TUNER: NcclKind = NcclKind::Tuner;

/// The algorithms that oxccl shares with NCCL, each with its row in NCCL's table. NCCL calls
/// the last PAT.
const SHARED: [(&str, usize); 3] = [("tree", 0), ("ring", 1), ("circulant", 6)];

/// NCCL's number for a collective that it asks its tuner about.
fn function(collective: Collective) -> Option<c_int> {
    use Collective as C;
    let tuned = [C::BROADCAST, C::REDUCE, C::ALL_GATHER, C::REDUCE_SCATTER, C::ALL_REDUCE];
    tuned.iter().position(|&it| it == collective).map(|number| number as c_int)
}

struct NcclTuner {
    table: TunerTable,
    logger: Logger,
}

fn start(host: &Host) -> Result<Box<dyn Tuner>> {
    let table = TunerTable::read(TUNER.load(host)?);
    Ok(Box::new(NcclTuner { table, logger: TUNER.logger(host) }))
}

impl Tuner for NcclTuner {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommTuner>> {
        Ok(Box::new(TunerInstance::start(self.table, self.logger, communicator)?))
    }
}

impl CommTuner for TunerInstance {
    fn tune(&self, call: &TunedCall<'_>, costs: &mut [Cost<'_>]) -> Result<()> {
        let Some(function) = function(call.call.collective) else { return Ok(()) };

        // Give each shared algorithm its lowest cost in microseconds, under each of NCCL's
        // protocols. An algorithm that an earlier tuner has ruled out is not offered.
        let lowest = SHARED.map(|(name, _)| {
            let own = costs.iter().filter(|cost| cost.algorithm() == name);
            own.map(|cost| cost.seconds).reduce(f64::min).filter(|seconds| seconds.is_finite())
        });
        let mut offered: CostTable = [[IGNORED; _]; _];
        for ((_, row), seconds) in SHARED.into_iter().zip(lowest) {
            offered[row].fill(seconds.map_or(IGNORED, |seconds| (seconds * 1e6) as f32));
        }
        let edited = self.edit(function, call.bytes(), offered)?;

        // NCCL's protocols are not oxccl's, so only an algorithm's best cell counts. Moving all of
        // the algorithm's costs alike keeps oxccl's choice of its protocol and chunk size.
        for ((name, row), lowest) in SHARED.into_iter().zip(lowest) {
            let Some(lowest) = lowest.filter(|_| edited[row] != offered[row]) else { continue };
            let cells = edited[row].into_iter().filter(|&cell| cell >= 0.0);
            let best = cells.reduce(f32::min).map_or(f64::INFINITY, |cell| f64::from(cell) / 1e6);
            for cost in costs.iter_mut().filter(|cost| cost.algorithm() == name) {
                cost.seconds = cost.seconds - lowest + best;
            }
        }
        Ok(())
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new(NAME).tuner(start)
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
