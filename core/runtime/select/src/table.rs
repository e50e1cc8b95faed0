//! The measurements that `oxccl tune` takes on a real job, and the tuner that applies them.

use std::sync::Arc;

use abi_stable::{sabi_trait::TD_Opaque, std_types::RSliceMut};
use oxccl_abi::{
    Collective, CommTuner, CommTunerBox, CommunicatorInfo, Cost, Facts, LinkCost, Outcome,
    Protocol, TunedCall, Tuner, TunerBox,
};

/// The fastest choice for one collective at one size.
#[derive(Clone, Debug, PartialEq)]
pub struct TunedChoice {
    /// The even form of the collective.
    pub collective: Collective,
    /// Bytes in the larger buffer.
    pub bytes: usize,
    /// The algorithm's name.
    pub algorithm: String,
    /// The protocol.
    pub protocol: Protocol,
    /// The chunk size.
    pub chunk_bytes: usize,
}

/// The contents of a tuning file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TuningTable {
    /// The cost of a shared-memory link. The three link costs apply to communicators of any shape.
    pub memory: Option<LinkCost>,
    /// The cost of a network link within a host.
    pub loopback: Option<LinkCost>,
    /// The cost of a link between hosts.
    pub network: Option<LinkCost>,
    /// The measured job's ranks, its hosts, and whether it used shared memory.
    pub shape: (usize, usize, bool),
    /// The fastest choices, which apply only to communicators of that shape.
    pub winners: Vec<TunedChoice>,
}

impl TuningTable {
    /// The winner at the nearest size, if that size is within a factor of four.
    pub(crate) fn winner(
        &self,
        collective: Collective,
        bytes: usize,
        facts: &Facts<'_>,
    ) -> Option<&TunedChoice> {
        let same_shape = self.shape == (facts.size(), facts.host_count(), facts.shared_memory);
        let winners =
            self.winners.iter().filter(|w| same_shape && w.collective == collective.even());
        let ratio =
            |w: &TunedChoice| w.bytes.max(bytes).max(1) as f64 / w.bytes.min(bytes).max(1) as f64;
        winners.filter(|w| ratio(w) <= 4.0).min_by(|a, b| ratio(a).total_cmp(&ratio(b)))
    }

    /// A tuner that makes the winners cost nothing.
    pub(crate) fn tuner(&self) -> TunerBox {
        TunerBox::from_value(WinnerTuner(Arc::new(self.clone())), TD_Opaque)
    }
}

#[derive(Clone)]
struct WinnerTuner(Arc<TuningTable>);

impl Tuner for WinnerTuner {
    fn open(&self, _communicator: &CommunicatorInfo<'_>) -> Outcome<CommTunerBox> {
        Outcome::ROk(CommTunerBox::from_value(self.clone(), TD_Opaque))
    }
}

impl CommTuner for WinnerTuner {
    fn tune(&self, call: &TunedCall<'_>, costs: RSliceMut<'_, Cost<'_>>) -> Outcome<()> {
        if let Some(winner) = self.0.winner(call.call.collective, call.bytes(), &call.facts) {
            // A device has only one chunk size.
            let has_won = |cost: &&mut Cost<'_>| {
                (cost.algorithm(), cost.protocol()) == (&winner.algorithm, winner.protocol)
                    && (call.on_devices || cost.chunk_bytes() == winner.chunk_bytes)
            };
            costs.into_mut_slice().iter_mut().filter(has_won).for_each(|cost| cost.seconds = 0.0);
        }
        Outcome::ROk(())
    }
}
