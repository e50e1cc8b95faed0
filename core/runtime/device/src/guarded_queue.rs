//! Holds streams for a device plugin whose queues cannot, at the cost of a second launch for each
//! batch.
//!
//! A stopped queue skips its work, and so would let the stream continue. Here each batch ends by
//! raising a flag, and a second queue, which never stops, waits for that flag on the same stream.

use abi_stable::{sabi_trait::TD_Opaque, std_types::RSlice};
use oxccl_abi::{DeviceOp, DeviceQueue, DeviceQueueBox, Keepsake, Outcome};

use crate::{
    batch::{ANY, fixed},
    flag::{Flag, RAISED},
};

struct GuardedQueue {
    main: DeviceQueueBox,
    guard: DeviceQueueBox,
    /// Raised by the main queue as a batch ends, or by the host to release the stream.
    passed: Flag,
    /// Raised by the guard once it has lowered `passed`, so that no raising is lost.
    ready: Flag,
}

/// A queue that runs batches on `main`, and holds their streams at `passed` once that has stopped.
/// `ready` must start raised.
pub(crate) fn new(
    main: DeviceQueueBox,
    guard: DeviceQueueBox,
    passed: Flag,
    ready: Flag,
) -> DeviceQueueBox {
    DeviceQueueBox::from_value(GuardedQueue { main, guard, passed, ready }, TD_Opaque)
}

/// Takes one flag and then raises another.
fn wait_then_signal(from: Flag, to: Flag) -> [DeviceOp<'static>; 2] {
    [
        DeviceOp::Wait { flag: from.device(), expected: ANY },
        DeviceOp::Signal { flag: to.device(), stamp: fixed(RAISED) },
    ]
}

impl DeviceQueue for GuardedQueue {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Outcome<bool> {
        // SAFETY: the caller promises that the stream is the device's.
        unsafe { self.main.retain(stream, keepsake) }
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: RSlice<'_, DeviceOp<'_>>) -> Outcome<()> {
        let batch = [&batch[..], &wait_then_signal(self.ready, self.passed)].concat();
        let guard = wait_then_signal(self.passed, self.ready);
        // SAFETY: the caller promises that the stream and the batch's addresses are valid, and the
        // flags last as long as the queues.
        unsafe {
            let enqueued = self.main.enqueue(stream, batch[..].into());
            enqueued.and_then(|()| self.guard.enqueue(stream, guard[..].into()))
        }
    }

    fn synchronize(&mut self) -> Outcome<()> {
        self.main.synchronize().and_then(|()| self.guard.synchronize())
    }
}
