//! Tuners: they edit the costs by which a call's algorithm is chosen.

use abi_stable::{
    StableAbi, sabi_trait,
    std_types::{RBox, RSliceMut, RStr},
};

use crate::{Call, CommunicatorInfo, Facts, Outcome, Protocol};

/// One way to run a call, and its cost. The cheapest way that may run is chosen.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, StableAbi)]
pub struct Cost<'a> {
    algorithm: RStr<'a>,
    protocol: Protocol,
    chunk_bytes: usize,
    /// The predicted time, which a tuner may change to any number from 0 up. A way that costs
    /// infinity runs only if no other can.
    pub seconds: f64,
}

impl<'a> Cost<'a> {
    /// A row of a table of costs.
    pub fn new(algorithm: &'a str, protocol: Protocol, chunk_bytes: usize, seconds: f64) -> Self {
        Self { algorithm: algorithm.into(), protocol, chunk_bytes, seconds }
    }

    /// The algorithm's name, as in `NCCL_ALGO`.
    pub fn algorithm(&self) -> &'a str {
        self.algorithm.as_str()
    }

    /// The protocol. Devices have only one, and ignore it.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The most bytes that a step moves in a round.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_bytes
    }
}

/// The call whose costs a tuner edits.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct TunedCall<'a> {
    /// The arguments that [all ranks share](Call::shared).
    pub call: Call<'a>,
    /// The communicator's topology and link costs.
    pub facts: Facts<'a>,
    /// Whether any rank of the communicator is on a device.
    pub on_devices: bool,
}

impl TunedCall<'_> {
    /// Bytes in the larger buffer, or 0 if not every rank knows the counts.
    pub fn bytes(&self) -> usize {
        self.call.bytes(self.facts.size())
    }
}

/// A tuner, for all of a rank's communicators.
#[sabi_trait]
pub trait Tuner: Send + Sync {
    /// Starts tuning a new communicator.
    #[sabi(last_prefix_field)]
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Outcome<CommTunerBox>;
}

/// A [`Tuner`] from any plugin.
pub type TunerBox = Tuner_TO<'static, RBox<()>>;

/// A tuner, for one communicator.
#[sabi_trait]
pub trait CommTuner: Send + Sync {
    /// Edits the costs of a call. Every rank must make the same edits.
    #[sabi(last_prefix_field)]
    fn tune(&self, call: &TunedCall<'_>, costs: RSliceMut<'_, Cost<'_>>) -> Outcome<()>;
}

/// A [`CommTuner`] from any plugin.
pub type CommTunerBox = CommTuner_TO<'static, RBox<()>>;
