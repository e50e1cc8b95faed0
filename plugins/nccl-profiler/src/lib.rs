//! The `nccl-profiler` plugin: runs an unmodified NCCL profiler plugin as a [`Profiler`].
//!
//! NCCL reports a call in two parts: nested events as it is enqueued, and then a kernel's channel as
//! it runs. Each of oxccl's calls is reported in the same way, with one channel.
//! `docs/nccl-plugins.md` has the rules.

mod descriptor;
mod instance;
mod names;

use std::collections::BTreeMap;

use oxccl_nccl_abi::Logger;
use oxccl_nccl_loader::NcclKind;
use oxccl_sdk::{
    CallInfo, Collective, CommProfiler, CommunicatorInfo, Event, EventMask, Host, Plugin, Profiler,
    Result, TransferInfo,
};

use crate::{
    descriptor::{Descriptor, EventType, Handle, Operation},
    instance::{ProfilerInstance, ProfilerTable, State},
};

/// The name of this plugin.
pub const NAME: &str = "nccl-profiler";

const PROFILER: NcclKind = NcclKind::Profiler;

struct NcclProfiler {
    table: ProfilerTable,
    logger: Logger,
}

fn start(host: &Host) -> Result<Box<dyn Profiler>> {
    let table = ProfilerTable::read(PROFILER.load(host)?);
    Ok(Box::new(NcclProfiler { table, logger: PROFILER.logger(host) }))
}

impl Profiler for NcclProfiler {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommProfiler>> {
        let plugin = ProfilerInstance::start(self.table, self.logger, communicator)?;
        let (counts, enqueued, running) = Default::default();
        Ok(Box::new(Reporter { plugin, ranks: communicator.size(), counts, enqueued, running }))
    }
}

/// Identifies a call among those of a communicator that have not ended.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Call(u64),
    Transfer(u64),
    Device(u64),
}

/// Turns one communicator's events into NCCL's.
struct Reporter {
    plugin: ProfilerInstance,
    ranks: usize,
    /// How many calls of each collective there have been, which is how NCCL numbers them.
    counts: BTreeMap<Collective, u64>,
    /// The events of the operations that have not begun, and of the channels that are running.
    enqueued: BTreeMap<Work, Vec<Handle>>,
    running: BTreeMap<Work, Vec<Handle>>,
}

impl Reporter {
    /// Reports a group of a collective or of transfers, in the order of NCCL's own thread.
    fn enqueue(&mut self, work: Work, call: Option<CallInfo<'_>>, transfers: &[TransferInfo]) {
        let collective = call.and_then(|call| {
            let count = self.counts.entry(call.collective.even()).or_default();
            Operation::collective(&call, std::mem::replace(count, *count + 1), self.ranks)
        });
        let operations =
            Vec::from_iter(collective.into_iter().chain(transfers.iter().map(Operation::transfer)));
        if operations.is_empty() {
            return;
        }
        let plugin = &self.plugin;

        // From version 5, the API's calls come first.
        let api_group = plugin.start_event(Descriptor::GroupApi, Handle::NONE);
        plugin.record(api_group, State::GroupStartApiStop, None);
        let call_api = |operation| {
            let handle = plugin.start_event(Descriptor::Api(operation), api_group);
            plugin.stop_event(handle);
            handle
        };
        let api_calls = Vec::from_iter(operations.iter().map(call_api));
        plugin.record(api_group, State::GroupEndApiStart, None);

        // Stopping an operation's event says only that it has been enqueued.
        let group = plugin.start_event(Descriptor::Group, Handle::NONE);
        let start = |(operation, api_call)| {
            let parent = if plugin.has(EventType::GroupApi) { api_call } else { group };
            plugin.start_event(Descriptor::Operation(operation, group), parent)
        };
        let handles = Vec::from_iter(operations.iter().zip(api_calls).map(start));
        handles.iter().chain([&group, &api_group]).for_each(|&handle| plugin.stop_event(handle));
        self.enqueued.insert(work, handles);
    }

    fn begin(&mut self, work: Work, time: u64) {
        let Some(operations) = self.enqueued.remove(&work) else { return };
        let start = |operation| self.plugin.start_event(Descriptor::Channel(time), operation);
        self.running.insert(work, operations.into_iter().map(start).collect());
    }

    fn end(&mut self, work: Work, time: u64) {
        for channel in self.running.remove(&work).into_iter().flatten() {
            self.plugin.record(channel, State::KernelChannelStop, Some(time));
            self.plugin.stop_event(channel);
        }
    }
}

impl CommProfiler for Reporter {
    // NCCL's plugin may change its own mask at any time, so that is read for each event.
    fn mask(&self) -> EventMask {
        EventMask::CALLS | EventMask::TRANSFERS | EventMask::DEVICE
    }

    fn on_event(&mut self, time: u64, event: &Event<'_>) -> Result<()> {
        match *event {
            Event::CallBegan { number, call } => {
                self.enqueue(Work::Call(number), Some(call), &[]);
                self.begin(Work::Call(number), time);
            }
            Event::TransferBegan { id, transfer } => {
                self.enqueue(Work::Transfer(id), None, &[transfer]);
                self.begin(Work::Transfer(id), time);
            }
            Event::DeviceEnqueued { id, is_captured: false, call, transfers } => {
                self.enqueue(Work::Device(id), call.into(), &transfers);
            }
            Event::DeviceBegan { id } => self.begin(Work::Device(id), time),
            Event::CallEnded { number } => self.end(Work::Call(number), time),
            Event::TransferEnded { id } => self.end(Work::Transfer(id), time),
            Event::DeviceEnded { id } => self.end(Work::Device(id), time),
            _ => {}
        }
        Ok(())
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new(NAME).profiler(start)
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
