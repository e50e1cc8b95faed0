//! Finds what a repeated piece of work leaves behind in the process.

use std::{fs, time::Duration};

use crate::probe::{Look, Probe, fail};

/// Rounds that may fill the plugin's pools and caches.
const WARM_UP: usize = 8;
const ROUNDS: usize = 32;

/// A leak grows in every batch of rounds. The C library's stacks and arenas grow too, whenever more
/// threads overlap than before, but they soon stop.
const BATCHES: usize = 3;

/// How long the plugin's own threads may take to clear up.
const SETTLE: Duration = Duration::from_secs(2);

/// Something that can leak, and how much of it a round may seem to leave through chance.
struct Gauge {
    unit: &'static str,
    noise: f64,
    read: fn() -> usize,
}

const GAUGES: [Gauge; 5] = [
    Gauge { unit: "descriptors", noise: 0.5, read: || entries("/proc/self/fd") },
    Gauge { unit: "threads", noise: 0.5, read: || entries("/proc/self/task") },
    Gauge { unit: "mappings", noise: 0.5, read: || text("/proc/self/maps").lines().count() },
    Gauge { unit: "KiB of memory", noise: 32.0, read: || kibibytes("RssAnon:") },
    Gauge { unit: "KiB of pinned memory", noise: 2.0, read: || kibibytes("VmPin:") },
];

fn entries(folder: &str) -> usize {
    fs::read_dir(folder).unwrap_or_else(|e| fail(format!("cannot list {folder}: {e}"))).count()
}

fn text(file: &str) -> String {
    fs::read_to_string(file).unwrap_or_else(|e| fail(format!("cannot read {file}: {e}")))
}

fn kibibytes(field: &str) -> usize {
    let status = text("/proc/self/status");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    value.and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// Runs `round` many times, and fails if the process grows with them.
pub(crate) fn demand_none(probe: &Probe, mut round: impl FnMut()) {
    (0..WARM_UP).for_each(|_| round());
    let read = || GAUGES.map(|gauge| (gauge.read)());
    // A peer does the same rounds, so their number must not depend on what this process finds.
    let starts = [(); BATCHES].map(|()| {
        let before = read();
        (0..ROUNDS).for_each(|_| round());
        before
    });
    let mut leak = None;
    probe.within(SETTLE.min(probe.options.patience), || {
        let readings = [&starts[..], &[read()]].concat();
        let least = |at: usize| {
            let growth = readings.windows(2).map(|pair| pair[1][at].saturating_sub(pair[0][at]));
            growth.min().unwrap_or(0)
        };
        let mut growth = GAUGES.iter().enumerate().map(|(at, gauge)| (gauge, least(at)));
        leak = growth.find(|(gauge, more)| *more as f64 > gauge.noise * ROUNDS as f64);
        Look::done_if(leak.is_none())
    });
    if let Some((gauge, more)) = leak {
        fail(format!("{ROUNDS} rounds left {more} {} behind", gauge.unit));
    }
}
