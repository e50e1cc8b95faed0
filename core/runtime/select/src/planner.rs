//! Builds a rank's plan for a call, for the host or for a device.

use std::{cell::Cell, sync::Arc};

use oxccl_abi::{Call, Plan};
use oxccl_verify::DeviceLayout;

use crate::{CallDescription, Choice, Chooser, CommTuners, PlanError, PlanTarget};

thread_local! {
    static WARNS_OF_FALLBACKS: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work`, whose blocking calls warn only if `warns` when `NCCL_ALGO` or `NCCL_PROTO` allows
/// nothing for them. The user should not hear of calls that oxccl makes for its own purposes.
pub fn with_fallback_warnings<T>(warns: bool, work: impl FnOnce() -> T) -> T {
    let before = WARNS_OF_FALLBACKS.replace(warns);
    let result = work();
    WARNS_OF_FALLBACKS.set(before);
    result
}

/// Plans the calls of one rank of one communicator. All fields but `rank` and `tuners` are the
/// same on every rank.
#[derive(Clone)]
pub struct Planner {
    /// The algorithms, and the rules for choosing among them.
    pub chooser: Arc<Chooser>,
    /// This rank.
    pub rank: usize,
    /// Each rank's host, numbered from 0 in order of first appearance.
    pub hosts: Arc<[u32]>,
    /// Each rank's domain, if the ranks of some host are in several.
    pub domains: Option<Arc<[u32]>>,
    /// Whether ranks on one host are expected to share memory.
    pub shared_memory: bool,
    /// The job's oversubscription: the most ranks per core on any machine.
    pub crowding: f64,
    /// Which ranks are on devices, if any are.
    pub devices: Option<Arc<DeviceLayout>>,
    /// The communicator's tuners, if it has any.
    pub tuners: Option<Arc<CommTuners>>,
}

impl Planner {
    /// The communicator's properties that affect the choice of plan.
    pub fn target(&self) -> PlanTarget<'_> {
        let facts = self.chooser.facts(&self.hosts, self.shared_memory, self.crowding);
        PlanTarget::new(facts, self.devices.as_deref()).with_domains(self.domains.as_deref())
    }

    /// Chooses how to run `call`.
    pub fn choose(&self, call: &Call<'_>) -> Result<Choice, PlanError> {
        let untuned = CommTuners::default();
        self.chooser.choose_tuned(call, &self.target(), self.tuners.as_deref().unwrap_or(&untuned))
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
            let choice = forced.cloned().map_or_else(|| self.choose(call), Ok)?;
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
            && WARNS_OF_FALLBACKS.get()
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
