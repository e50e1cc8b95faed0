//! Implements the stable ABI's traits for a plugin's [`Tuner`].

use abi_stable::{sabi_trait::TD_Opaque, std_types::RSliceMut};
use oxccl_abi::{self as abi, CommTunerBox, Outcome};

use super::PanicGuard;
use crate::{CommTuner, CommunicatorInfo, Cost, TunedCall, Tuner};

impl abi::Tuner for PanicGuard<Box<dyn Tuner>> {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Outcome<CommTunerBox> {
        self.with(|tuner| tuner.open(communicator))
            .map(|new| CommTunerBox::from_value(self.child(new), TD_Opaque))
    }
}

impl abi::CommTuner for PanicGuard<Box<dyn CommTuner>> {
    fn tune(&self, call: &TunedCall<'_>, costs: RSliceMut<'_, Cost<'_>>) -> Outcome<()> {
        self.with(|tuner| tuner.tune(call, costs.into_mut_slice()))
    }
}
