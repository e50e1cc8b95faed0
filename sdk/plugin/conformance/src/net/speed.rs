//! Measures a `Net`. The figures are reported, and never fail the check.

use std::time::{Duration, Instant};

use oxccl_abi::NET_QUEUE;

use super::{flow::TrafficSpec, frame, link::TestLink, on_link};
use crate::worker::{PollResult, TestContext};

/// How long each figure is measured for, roughly.
const MEASURE_TIME: Duration = Duration::from_millis(300);

/// The shortest time of `batch`, over as many runs as fit in [`MEASURE_TIME`].
fn best(context: &TestContext, mut batch: impl FnMut()) -> f64 {
    let start = Instant::now();
    let mut best = Duration::MAX;
    loop {
        let began = Instant::now();
        batch();
        best = best.min(began.elapsed());
        let is_over = start.elapsed() > MEASURE_TIME;
        if context.exchange_with_peer(&is_over) | is_over {
            return best.as_secs_f64();
        }
    }
}

/// Transfers `count` more messages of a flow in progress.
fn transfer(context: &TestContext, link: &mut TestLink<'_>, sends: bool, count: usize) {
    link.flow(sends).traffic.count += count;
    context.poll_until("no message completed", || match link.step() {
        _ if link.flow(sends).is_finished() => PollResult::Done,
        true => PollResult::Progressed,
        false => PollResult::Idle,
    });
}

/// The shortest time for `count` messages of `size` from side 0 and one short reply, averaged over
/// `times` repeats.
fn time(
    context: &TestContext,
    link: &mut TestLink<'_>,
    size: usize,
    count: usize,
    times: usize,
) -> f64 {
    let leads = context.side == 0;
    for (size, sends) in [(size, leads), (8, !leads)] {
        link.begin(TrafficSpec { is_checked: false, ..TrafficSpec::new(&[size], count, 0) }, sends);
        // The first count only sized the buffers. `transfer` raises the count as needed.
        link.flow(sends).traffic.count = 0;
    }
    let seconds = best(context, || {
        for _ in 0..times {
            transfer(context, link, leads, count);
            transfer(context, link, !leads, 1);
        }
    });
    link.finish();
    seconds / times as f64
}

pub(super) fn measure(context: &TestContext) {
    on_link(context, |link| {
        let latency = time(context, link, 8, 1, 50) / 2.0;
        let size = frame(context);
        let bandwidth = (size * NET_QUEUE) as f64 / time(context, link, size, NET_QUEUE, 1);
        if context.side == 0 {
            let latency = latency * 1e6;
            let bandwidth = bandwidth / 1e6;
            context.note(format!("latency {latency:.1} µs, bandwidth {bandwidth:.0} MB/s"));
        }
    });
}
