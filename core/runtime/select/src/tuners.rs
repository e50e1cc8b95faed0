//! Lets a communicator's tuners edit the costs of a call's candidates.

use oxccl_abi::{Call, CommTunerBox, CommunicatorInfo, Cost, TunedCall, TunerBox};

use crate::{PlanError, PlanTarget};

/// A tuner, with the name by which errors call it.
pub struct NamedTuner {
    /// The plugin's name.
    pub name: String,
    /// The tuner.
    pub tuner: TunerBox,
}

/// The tuners of one communicator, in the order in which they edit. Each has its name, and may have
/// failed to open.
#[derive(Default)]
pub struct CommTuners(Vec<(String, Result<CommTunerBox, String>)>);

impl CommTuners {
    /// Opens each of `tuners` for a communicator.
    pub(crate) fn open<'a>(
        tuners: impl Iterator<Item = &'a NamedTuner>,
        communicator: &CommunicatorInfo<'_>,
    ) -> Self {
        let open = |NamedTuner { name, tuner }: &NamedTuner| {
            (name.clone(), tuner.open(communicator).into_result().map_err(String::from))
        };
        Self(tuners.map(open).collect())
    }

    /// Whether the communicator has no tuner.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Has each tuner edit the `costs` of `call`.
    pub(crate) fn tune(
        &self,
        call: &Call<'_>,
        target: &PlanTarget<'_>,
        costs: &mut [Cost<'_>],
    ) -> Result<(), PlanError> {
        let on_devices = target.devices.is_some();
        let call = TunedCall { call: call.shared(), facts: target.facts, on_devices };
        for (name, tuner) in &self.0 {
            let failed = |why: String| PlanError::Tuner(name.clone(), why);
            let tuner = tuner.as_ref().map_err(|why| failed(why.clone()))?;
            let before = costs.to_vec();
            tuner.tune(&call, costs.into()).into_result().map_err(|why| failed(why.into()))?;
            oxccl_verify::check_cost_edits(&before, costs).map_err(failed)?;
        }
        Ok(())
    }
}
