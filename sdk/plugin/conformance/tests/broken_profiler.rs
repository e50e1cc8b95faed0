//! The example profiler, with faults.

mod common;

use std::{
    fs::File,
    mem,
    thread::{self, ThreadId},
    time::Duration,
};

use oxccl_sdk::{
    CommProfiler, CommunicatorInfo, Error, Event, EventMask, Host, Plugin, Profiler, Result,
};

use crate::common::{choose_fault, faults, has};

faults! {
    needs_a_whole_job: "profiler.start", "`open` failed: this is a part of the job";
    expects_transfers_in_order: "profiler.events", "out of order, on TransferEnded { id: 2 }";
    expects_time_to_advance: "profiler.events", "divide by zero";
    expects_calls_to_end: "profiler.events", "a call is running, on Failed";
    bound_to_thread: "profiler.threads", "wrong thread";
    sleeps: "profiler.blocking", "or more on CallEnded";
    leaks_descriptors: "profiler.leaks", "descriptors behind";
}

oxccl_sdk::plugin!(Plugin::new("broken").profiler(start), export_if = any());

fn start(host: &Host) -> Result<Box<dyn Profiler>> {
    choose_fault(host);
    Ok(Box::new(Faulty(oxccl_example_profiler::start(host)?)))
}

struct Faulty(Box<dyn Profiler>);

fn refuse_if(is_refused: bool, why: &str) -> Result<()> {
    if is_refused { Err(Error::new(why)) } else { Ok(()) }
}

impl Profiler for Faulty {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommProfiler>> {
        let is_part = communicator.job_ranks()[0] != 0;
        refuse_if(has("needs_a_whole_job") && is_part, "this is a part of the job")?;
        if has("leaks_descriptors") {
            mem::forget(File::open("/dev/null")?);
        }
        let (inner, thread) = (self.0.open(communicator)?, thread::current().id());
        Ok(Box::new(FaultyComm { inner, thread, ended_transfers: 0, is_running: false, time: 0 }))
    }
}

struct FaultyComm {
    inner: Box<dyn CommProfiler>,
    thread: ThreadId,
    ended_transfers: u64,
    is_running: bool,
    time: u64,
}

impl CommProfiler for FaultyComm {
    fn mask(&self) -> EventMask {
        self.inner.mask() | EventMask::TRANSFERS
    }

    fn on_event(&mut self, time: u64, event: &Event<'_>) -> Result<()> {
        refuse_if(has("bound_to_thread") && thread::current().id() != self.thread, "wrong thread")?;
        if has("expects_time_to_advance") {
            std::hint::black_box(1 / (time - mem::replace(&mut self.time, time)));
        }
        match *event {
            Event::CallBegan { .. } => self.is_running = true,
            Event::CallEnded { .. } if has("sleeps") => thread::sleep(Duration::from_millis(2)),
            Event::CallEnded { .. } => self.is_running = false,
            Event::TransferEnded { id } => {
                self.ended_transfers += 1;
                let is_early = id != self.ended_transfers;
                refuse_if(has("expects_transfers_in_order") && is_early, "out of order")?;
            }
            Event::Failed { .. } => {
                refuse_if(has("expects_calls_to_end") && self.is_running, "a call is running")?;
            }
            _ => {}
        }
        self.inner.on_event(time, event)
    }
}
