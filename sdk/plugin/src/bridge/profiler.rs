//! Implements the stable ABI's traits for a plugin's [`Profiler`].

use abi_stable::sabi_trait::TD_Opaque;
use oxccl_abi::{self as abi, CommProfilerBox, Outcome};

use super::PanicGuard;
use crate::{CommProfiler, CommunicatorInfo, Event, EventMask, Profiler};

/// A profiler with its mask, which was read once while catching panics.
struct MaskedProfiler {
    mask: EventMask,
    profiler: PanicGuard<Box<dyn CommProfiler>>,
}

impl abi::Profiler for PanicGuard<Box<dyn Profiler>> {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Outcome<CommProfilerBox> {
        self.with(|profiler| {
            let profiler = self.child(profiler.open(communicator)?);
            let masked = MaskedProfiler { mask: profiler.inner.mask(), profiler };
            Ok(CommProfilerBox::from_value(masked, TD_Opaque))
        })
    }
}

impl abi::CommProfiler for MaskedProfiler {
    fn mask(&self) -> EventMask {
        self.mask
    }

    fn on_event(&mut self, time: u64, event: &Event<'_>) -> Outcome<()> {
        self.profiler.with_mut(|profiler| profiler.on_event(time, event))
    }
}
