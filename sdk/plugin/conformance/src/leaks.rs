//! Detects resources that repeated work leaks.

use std::{fs, time::Duration};

use crate::worker::{PollResult, TestContext, fail};

/// Rounds that may fill the plugin's pools and caches.
const WARM_UP: usize = 8;
const ROUNDS: usize = 32;

/// A leak grows in every batch of rounds. The C library's stacks and arenas also grow when more
/// threads overlap than before, but they soon stop.
const BATCHES: usize = 3;

/// How long the plugin's own threads may take to clean up.
const SETTLE: Duration = Duration::from_secs(2);

/// A resource that can leak, and how much growth per round is noise.
struct LeakGauge {
    unit: &'static str,
    noise: f64,
    read: fn() -> usize,
}

const GAUGES: [LeakGauge; 5] = [
    LeakGauge { unit: "descriptors", noise: 0.5, read: || entries("/proc/self/fd") },
    LeakGauge { unit: "threads", noise: 0.5, read: || entries("/proc/self/task") },
    LeakGauge { unit: "mappings", noise: 0.5, read: || text("/proc/self/maps").lines().count() },
    LeakGauge { unit: "KiB of memory", noise: 32.0, read: || kibibytes("RssAnon:") },
    LeakGauge { unit: "KiB of pinned memory", noise: 2.0, read: || kibibytes("VmPin:") },
];

fn entries(directory: &str) -> usize {
    fs::read_dir(directory)
        .unwrap_or_else(|e| fail(format!("cannot list {directory}: {e}")))
        .count()
}

fn text(file: &str) -> String {
    fs::read_to_string(file).unwrap_or_else(|e| fail(format!("cannot read {file}: {e}")))
}

fn kibibytes(field: &str) -> usize {
    let status = text("/proc/self/status");
    let value =
        status.lines().find_map(|socket| socket.strip_prefix(field)?.split_whitespace().next());
    value.and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// Runs `round` many times, and fails if the process keeps growing.
pub(crate) fn ensure_no_leak(context: &TestContext, mut round: impl FnMut()) {
    (0..WARM_UP).for_each(|_| round());
    let read = || GAUGES.map(|gauge| (gauge.read)());
    // A peer runs the same rounds, so their number must not depend on this process's readings.
    let starts = [(); BATCHES].map(|()| {
        let before = read();
        (0..ROUNDS).for_each(|_| round());
        before
    });
    let mut leak = None;
    context.poll_within(SETTLE.min(context.options.patience), || {
        let readings = [&starts[..], &[read()]].concat();
        let least = |at: usize| {
            let growth = readings.windows(2).map(|pair| pair[1][at].saturating_sub(pair[0][at]));
            growth.min().unwrap_or(0)
        };
        let mut growth = GAUGES.iter().enumerate().map(|(at, gauge)| (gauge, least(at)));
        leak = growth.find(|(gauge, more)| *more as f64 > gauge.noise * ROUNDS as f64);
        PollResult::done_if(leak.is_none())
    });
    if let Some((gauge, more)) = leak {
        fail(format!("{ROUNDS} rounds left {more} {} behind", gauge.unit));
    }
}
