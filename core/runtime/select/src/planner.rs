//! Gets a rank's plan for a call, whether a host or a device will run it.

use std::sync::Arc;

use oxccl_abi::{Call, Plan};
use oxccl_verify::DeviceLayout;

use crate::{Choice, Chooser, Description, PlanError, Target};

/// Plans the calls of one rank of one communicator. All fields but `rank` are the same on every
/// rank.
#[derive(Clone)]
pub struct Planner {
    /// The algorithms, and the rules for choosing among them.
    pub chooser: Arc<Chooser>,
    /// This rank.
    pub rank: usize,
    /// Each rank's host, numbered from 0 in order of first appearance.
    pub hosts: Arc<[u32]>,
    /// Whether ranks on one host are expected to share memory.
    pub shared_memory: bool,
    /// The most ranks of the job that share a core.
    pub crowding: f64,
    /// Which ranks are on devices, if any are.
    pub devices: Option<Arc<DeviceLayout>>,
}

impl Planner {
    /// What steers the choice of plan.
    pub fn target(&self) -> Target<'_> {
        let facts = self.chooser.facts(&self.hosts, self.shared_memory, self.crowding);
        Target::new(facts, self.devices.as_deref())
    }

    /// This rank's plan for `call`, by the `imposed` choice or else by the chooser's.
    pub fn plan(
        &self,
        call: &Call<'_>,
        imposed: Option<&Choice>,
    ) -> Result<(Choice, Plan), PlanError> {
        let target = self.target();
        let choice = imposed.cloned().map_or_else(|| self.chooser.choose(call, &target), Ok)?;
        let plan = self.chooser.plan(&choice, call, &target, self.rank)?;
        self.report_choice(call, &choice);
        Ok((choice, plan))
    }

    /// Logs how a call will be run, and warns if that is not what the user asked for, or if an
    /// algorithm was refused.
    fn report_choice(&self, call: &Call<'_>, choice: &Choice) {
        for warning in self.chooser.take_warnings(choice).iter().filter(|_| self.rank == 0) {
            oxccl_log::warn(warning);
        }
        if let Some(why) = choice.fallback.as_ref().filter(|_| self.rank == 0)
            && self.chooser.is_first_fallback(call.collective)
        {
            oxccl_log::warn(why);
        }
        oxccl_log::info!(
            COLL | TUNING,
            self.rank,
            "{}: algorithm {}, protocol {}, chunks of {} bytes, predicted {:.1} us",
            Description::of(call),
            self.chooser.name(choice),
            choice.protocol,
            choice.chunk_bytes,
            choice.seconds * 1e6
        );
    }
}
