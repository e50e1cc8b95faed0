//! A profiler for oxccl: adds up the time of each collective and algorithm in host memory. It logs
//! the totals when a communicator ends, and `NCCL_DEBUG=INFO` shows them.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, time::Duration};

use oxccl_sdk::{
    Collective, CommProfiler, CommunicatorInfo, Event, EventMask, Host, LogLevel, Plugin, Profiler,
    Result,
};

/// The plugin's name, as `oxccl info` and the log show it.
const NAME: &str = "totals";

oxccl_sdk::plugin!(Plugin::new(NAME).profiler(start));

/// Starts the profiler, once for each rank.
pub fn start(host: &Host) -> Result<Box<dyn Profiler>> {
    Ok(Box::new(Totals(host.clone())))
}

struct Totals(Host);

impl Profiler for Totals {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommProfiler>> {
        let name = format!("rank {} of communicator {:x}", communicator.rank, communicator.id);
        let (running, totals) = Default::default();
        Ok(Box::new(CommTotals { host: self.0.clone(), name, running, totals }))
    }
}

/// A collective and its algorithm.
type CallKind = (Collective, String);

/// The profiler of one communicator.
struct CommTotals {
    host: Host,
    name: String,
    /// The call that is running, and when it began.
    running: Option<(CallKind, u64)>,
    /// The number of calls of each kind, and their time.
    totals: BTreeMap<CallKind, (u64, Duration)>,
}

impl CommProfiler for CommTotals {
    fn mask(&self) -> EventMask {
        EventMask::CALLS
    }

    fn on_event(&mut self, time: u64, event: &Event<'_>) -> Result<()> {
        match event {
            Event::CallBegan { call, .. } => {
                self.running = Some(((call.collective, call.algorithm.to_string()), time));
            }
            Event::CallEnded { .. } => {
                if let Some((kind, began)) = self.running.take() {
                    let (calls, total) = self.totals.entry(kind).or_default();
                    *calls += 1;
                    *total += Duration::from_nanos(time - began);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

// An event must not wait, so the output is left until the end.
impl Drop for CommTotals {
    fn drop(&mut self) {
        for ((collective, algorithm), (calls, total)) in &self.totals {
            let line = format!("{}: {calls} {collective} by {algorithm} in {total:?}", self.name);
            self.host.log(LogLevel::INFO, &line);
        }
    }
}

#[test]
fn it_passes_the_conformance_check() {
    oxccl_sdk::check::Check::linked(&ENTRY).assert();
}
