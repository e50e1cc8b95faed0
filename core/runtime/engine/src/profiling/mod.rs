//! Passes a communicator's events to its profilers.
//!
//! An engine with no profiler has no [`Profiling`], and tests one pointer in each poll.

mod collectives;

use std::{
    sync::LazyLock,
    time::{Instant, SystemTime},
};

use oxccl_abi::{Call, CallInfo, CommProfilerBox, Event, EventMask, TransferInfo};
use oxccl_link::Named;
use oxccl_select::Choice;

pub(crate) use self::collectives::CollectiveEvents;
use crate::{RequestId, Transfer};

/// Nanoseconds since 1970. The value is monotonic, and agrees between the processes of a host.
pub fn event_time() -> u64 {
    static START: LazyLock<(SystemTime, Instant)> =
        LazyLock::new(|| (SystemTime::now(), Instant::now()));
    let (date, instant) = *START;
    let start = date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (start + instant.elapsed()).as_nanos() as u64
}

/// Describes a call among `size` ranks, which runs `algorithm` as `choice` says.
pub fn call_info<'a>(
    call: &Call<'_>,
    size: usize,
    choice: &Choice,
    algorithm: &'a str,
) -> CallInfo<'a> {
    let sums = [call.input_counts(), call.output_counts()].map(|counts| counts.iter().sum());
    let bytes = match call.collective.is_uneven() {
        true => sums.into_iter().fold(call.count, usize::max) * call.element_size,
        false => call.bytes(size),
    };
    let &Call { collective, data_type, op, root, count, .. } = call;
    let (protocol, algorithm) = (choice.protocol, algorithm.into());
    CallInfo { collective, data_type, op, protocol, root, count, bytes, algorithm }
}

impl Transfer {
    /// Describes the transfer for profilers.
    pub fn info(&self) -> TransferInfo {
        let &Self { sends, data_type, peer, tag, .. } = self;
        TransferInfo { sends, data_type, peer, tag, bytes: self.buffer.size() }
    }
}

/// A communicator's profilers, each with its mask.
pub(crate) struct Profilers {
    all: Vec<(Named<CommProfilerBox>, EventMask)>,
    /// The union of the masks.
    mask: EventMask,
    latest_time: u64,
}

impl Profilers {
    pub(crate) fn want(&self, mask: EventMask) -> bool {
        self.mask.intersects(mask)
    }

    /// Gives `event` to the profilers that want it, and drops any that fails.
    pub(crate) fn emit(&mut self, time: u64, event: &Event<'_>) {
        // A poll dates some events at its start, and other events may have come since.
        self.latest_time = time.max(self.latest_time);
        self.all.retain_mut(|(Named { name, inner }, mask)| {
            if !mask.intersects(event.mask()) {
                return true;
            }
            let result = inner.on_event(self.latest_time, event).into_result();
            let warn = |why: &_| oxccl_log::warn(&format!("profiler {name} is stopped: {why}"));
            result.inspect_err(warn).is_ok()
        });
    }
}

/// The profilers of an engine, and what has been reported to them.
pub(crate) struct Profiling {
    pub(crate) profilers: Profilers,
    pub(crate) collectives: CollectiveEvents,
    /// The transfers that have begun and not ended, each with its number.
    transfers: Vec<(RequestId, u64)>,
    transfer_count: u64,
}

impl Profiling {
    /// `None` if no profiler wants any event.
    pub(crate) fn new(profilers: Vec<Named<CommProfilerBox>>) -> Option<Box<Self>> {
        let with_mask = |profiler: Named<CommProfilerBox>| {
            let mask = profiler.inner.mask();
            (mask != EventMask::NONE).then_some((profiler, mask))
        };
        let all = Vec::from_iter(profilers.into_iter().filter_map(with_mask));
        let mask = all.iter().map(|profiler| profiler.1).reduce(|a, b| a | b)?;
        Some(Box::new(Self {
            profilers: Profilers { all, mask, latest_time: 0 },
            collectives: CollectiveEvents::default(),
            transfers: Vec::new(),
            transfer_count: 0,
        }))
    }

    #[cold]
    pub(crate) fn begin_transfer(&mut self, request_id: RequestId, transfer: &Transfer) {
        if self.profilers.want(EventMask::TRANSFERS) {
            self.transfer_count += 1;
            self.transfers.push((request_id, self.transfer_count));
            let began = Event::TransferBegan { id: self.transfer_count, transfer: transfer.info() };
            self.profilers.emit(event_time(), &began);
        }
    }

    /// Reports the end of each transfer that `is_over`.
    #[cold]
    pub(crate) fn end_transfers(&mut self, is_over: impl Fn(RequestId) -> bool) {
        for (_, id) in self.transfers.extract_if(.., |transfer| is_over(transfer.0)) {
            self.profilers.emit(event_time(), &Event::TransferEnded { id });
        }
    }

    /// Reports the communicator's failure, which is the last event.
    pub(crate) fn fail(&mut self, text: &str) {
        self.profilers.emit(event_time(), &Event::Failed { text: text.into() });
        self.profilers.mask = EventMask::NONE;
        self.transfers.clear();
    }
}
