//! Builds a rank's plan for a call, for the host or for a device.

use std::sync::Arc;

use oxccl_abi::{Call, Plan};
use oxccl_verify::DeviceLayout;

use crate::{CallDescription, Choice, Chooser, PlanError, PlanTarget};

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
    /// The job's oversubscription: the most ranks per core on any machine.
    pub crowding: f64,
    /// Which ranks are on devices, if any are.
    pub devices: Option<Arc<DeviceLayout>>,
}

impl Planner {
    /// The communicator's properties that affect the choice of plan.
    pub fn target(&self) -> PlanTarget<'_> {
        let facts = self.chooser.facts(&self.hosts, self.shared_memory, self.crowding);
        PlanTarget::new(facts, self.devices.as_deref())
    }

    /// Builds this rank's plan for `call`, with the `forced` choice or else the chooser's.
    pub fn plan(
        &self,
        call: &Call<'_>,
        forced: Option<&Choice>,
    ) -> Result<(Choice, Plan), PlanError> {
        // Cost models divide by zero, on which a program may trap. Ranks must also round alike.
        oxccl_reduce::in_default_float_mode(|| {
            let target = self.target();
            let choice = forced.cloned().map_or_else(|| self.chooser.choose(call, &target), Ok)?;
            let plan = self.chooser.plan(&choice, call, &target, self.rank)?;
            self.report_choice(call, &choice);
            Ok((choice, plan))
        })
    }

    /// Logs how a call will run. Rank 0 also warns of a fallback or a rejected algorithm.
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
            CallDescription::of(call),
            self.chooser.name(choice),
            choice.protocol,
            choice.chunk_bytes,
            choice.seconds * 1e6
        );
    }
}
