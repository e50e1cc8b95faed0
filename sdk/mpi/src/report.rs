//! The report of `OXCCL_MPI_REPORT=1`.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use crate::{failure::print, function::Function};

/// Who made a call.
#[derive(Clone, Copy)]
pub(crate) enum Route {
    Taken,
    Passed,
}

#[derive(Default)]
struct Total {
    calls: AtomicU64,
    nanoseconds: AtomicU64,
}

/// One rank's calls, by function and then by [`Route`].
#[derive(Default)]
pub(crate) struct Report([[Total; 2]; Function::ALL.len()]);

impl Report {
    /// Counts a call that began at `start` and has just ended.
    pub(crate) fn record(&self, function: Function, route: Route, start: Instant) {
        let total = &self.0[function as usize][route as usize];
        total.calls.fetch_add(1, Relaxed);
        total.nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    }

    pub(crate) fn print(&self) {
        let line = |(function, totals): (&Function, &[Total; 2])| {
            let [taken, passed] = totals.each_ref().map(|total| total.calls.load(Relaxed));
            let [in_oxccl, in_mpi] =
                totals.each_ref().map(|total| total.nanoseconds.load(Relaxed) as f64 / 1e9);
            let name = function.name();
            format!(
                "{name} taken {taken} passed {passed} \
                 ({in_oxccl:.6} s taken, {in_mpi:.6} s passed)\n"
            )
        };
        print(&String::from_iter(Function::ALL.iter().zip(&self.0).map(line)));
    }
}
