//! The events of a device's work, which the proxy finds by reading the device's status words.

use std::{collections::VecDeque, sync::Arc};

use oxccl_abi::{CallInfo, Event, TransferInfo};
use oxccl_engine::ProxyContext;

use crate::flag::CALL_INCREMENT;

/// What profilers are told of a call.
#[derive(Debug)]
pub(crate) enum WorkInfo {
    /// A collective, and its algorithm's name, which the first part lacks.
    Collective(CallInfo<'static>, String),
    Transfers(Vec<TransferInfo>),
}

/// A call that has been enqueued or captured.
pub(crate) struct EnqueuedWork {
    pub(crate) info: Arc<WorkInfo>,
    /// The number under which the device reports the call.
    pub(crate) number: u64,
    /// How many eager calls there are up to this call, unless it is captured.
    pub(crate) eager_count: Option<u64>,
}

/// An eager call whose end has not been reported.
struct OpenWork {
    id: u64,
    work: EnqueuedWork,
    has_begun: bool,
}

#[derive(Default)]
pub(crate) struct DeviceEvents {
    latest_id: u64,
    open: VecDeque<OpenWork>,
    /// The number and id of each captured collective. A new call may take an old call's number.
    captured: Vec<(u64, u64)>,
    /// The device's word for its current collective, when that was last read.
    current: u64,
}

impl DeviceEvents {
    /// Whether the device has eager work, whose times are as fine as the proxy's polls.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.open.is_empty()
    }

    /// Reports the `new` calls, and what the status words show: that the device has begun the
    /// `current` collective, and has `done` that many eager calls.
    pub(crate) fn report(
        &mut self,
        new: Vec<EnqueuedWork>,
        (current, done): (u64, u64),
        context: &mut ProxyContext<'_>,
    ) {
        new.into_iter().for_each(|work| self.enqueue(work, context));
        let number = current % CALL_INCREMENT;
        while let Some(OpenWork { id, work, has_begun }) = self.open.front_mut() {
            let is_done = work.eager_count <= Some(done);
            // Sends and receives report no start, and so count from when they are next.
            let is_next = matches!(*work.info, WorkInfo::Transfers(_));
            if !*has_begun && (is_done || is_next || work.number == number) {
                *has_begun = true;
                context.emit(&Event::DeviceBegan { id: *id });
            }
            if !is_done {
                break;
            }
            context.emit(&Event::DeviceEnded { id: *id });
            self.open.pop_front();
        }
        if std::mem::replace(&mut self.current, current) != current
            && let Some(&(_, id)) = self.captured.iter().find(|captured| captured.0 == number)
        {
            context.emit(&Event::DeviceReplayed { id });
        }
    }

    fn enqueue(&mut self, work: EnqueuedWork, context: &mut ProxyContext<'_>) {
        self.latest_id += 1;
        let id = self.latest_id;
        let is_captured = work.eager_count.is_none();
        let (call, transfers) = match &*work.info {
            WorkInfo::Collective(call, name) => {
                (Some(CallInfo { algorithm: name.as_str().into(), ..*call }), &[][..])
            }
            WorkInfo::Transfers(transfers) => (None, &transfers[..]),
        };
        let (call, transfers) = (call.into(), transfers.into());
        context.emit(&Event::DeviceEnqueued { id, is_captured, call, transfers });
        if is_captured {
            self.captured.retain(|captured| captured.0 != work.number);
            self.captured.push((work.number, id));
        } else {
            self.open.push_back(OpenWork { id, work, has_begun: false });
        }
    }
}
