//! The example tuner, with faults.

mod common;

use std::{
    mem, process,
    sync::atomic::{AtomicU32, Ordering},
};

use oxccl_example_tuner::LargeRings;
use oxccl_sdk::{CommTuner, CommunicatorInfo, Cost, Error, Host, Plugin, Result, TunedCall, Tuner};

use crate::common::{choose_fault, faults, has};

faults! {
    needs_a_peer: "tuner.start", "`open` failed: there is only one rank";
    gives_nan: "tuner.edits", "a cost of NaN";
    gives_a_negative_cost: "tuner.edits", "a cost of -1";
    sorts_the_table: "tuner.edits", "it moved or replaced a row";
    counts_on_ring: "tuner.edits", "with a table of binomial, direct";
    learns: "tuner.agree", "when it was asked again";
    depends_on_rank: "tuner.agree", "ranks 0 and 2 made different edits";
    depends_on_process: "tuner.agree", "two processes made different edits";
    leaks_memory: "tuner.leaks", "KiB of memory behind";
}

oxccl_sdk::plugin!(Plugin::new("broken").tuner(start), export_if = any());

fn start(host: &Host) -> Result<Box<dyn Tuner>> {
    choose_fault(host);
    Ok(Box::new(Faulty))
}

struct Faulty;

impl Tuner for Faulty {
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommTuner>> {
        if has("needs_a_peer") && communicator.size() == 1 {
            return Err(Error::new("there is only one rank"));
        } else if has("leaks_memory") {
            mem::forget(vec![1u8; 100_000]);
        }
        let inner = LargeRings.open(communicator)?;
        Ok(Box::new(FaultyComm { inner, rank: communicator.rank as u32, asked: 0.into() }))
    }
}

struct FaultyComm {
    inner: Box<dyn CommTuner>,
    rank: u32,
    asked: AtomicU32,
}

impl CommTuner for FaultyComm {
    fn tune(&self, call: &TunedCall<'_>, costs: &mut [Cost<'_>]) -> Result<()> {
        self.inner.tune(call, costs)?;
        let wrong_costs = [
            ("gives_nan", f64::NAN),
            ("gives_a_negative_cost", -1.0),
            ("learns", self.asked.fetch_add(1, Ordering::Relaxed).into()),
            ("depends_on_rank", u32::from(self.rank == 2).into()),
            ("depends_on_process", process::id().into()),
        ];
        if let Some((_, seconds)) = wrong_costs.into_iter().find(|(fault, _)| has(fault)) {
            costs[0].seconds = seconds;
        } else if has("sorts_the_table") {
            costs.sort_by_key(|cost| cost.algorithm());
        } else if has("counts_on_ring") {
            costs.iter_mut().find(|cost| cost.algorithm() == "ring").unwrap().seconds = 0.0;
        }
        Ok(())
    }
}
