//! The row that compares oxccl's sends and receives with those of the MPI libraries.

use anyhow::Result;

use super::both_apis;
use crate::{
    cell::BenchCase,
    isolation::on_cores,
    libraries::{JobTransport, Library, MpiKind},
    options::SIZES,
    report::{Conversion, Section, TargetResult},
    results::{LibraryTimes, RatioSummary, Role},
    runner::Runner,
};

/// UCC has only collectives, so Open MPI sends the same way with it.
const PEERS: &[MpiKind] = &[MpiKind::Openmpi, MpiKind::Ucx, MpiKind::Mpich, MpiKind::Intel];

/// The most messages in a window, and the most bytes. Each message has memory of its own.
const WINDOW_MESSAGES: usize = 64;
const WINDOW_BYTES: usize = 64 << 20;

/// One table of the row, for either transport.
struct Quantity {
    name: &'static str,
    cells: fn() -> Vec<BenchCase>,
    unit: &'static str,
    convert: Conversion,
}

const LATENCY: Quantity = Quantity {
    name: "Latency",
    cells: || BenchCase::grid(&["ping_pong"], SIZES, 2),
    unit: "Microseconds for half a round trip",
    convert: |_, time| time / 2.0,
};
const BANDWIDTH: Quantity = Quantity {
    name: "Bandwidth",
    cells: || SIZES.iter().copied().map(window_of).collect(),
    unit: "MB/s in a window of sends",
    convert: |cell, time| cell.bytes() as f64 / time,
};

fn window_of(size: usize) -> BenchCase {
    BenchCase::window(WINDOW_MESSAGES.min(WINDOW_BYTES / size), size)
}

pub(super) fn measure(runner: &Runner) -> Result<Section> {
    let peers = runner.options.peers_among(PEERS)?.into_iter().map(Library::Mpi);
    let libraries: Vec<_> = peers.chain(both_apis(runner, false)).collect();
    let missing_peers = runner.options.left_out_among(PEERS);
    let mut whole = Section { missing_peers, ..Section::default() };
    for (transport, medium) in
        [(JobTransport::Shm, "shared memory"), (JobTransport::Tcp, "loopback TCP")]
    {
        for Quantity { name, cells, unit, convert } in [LATENCY, BANDWIDTH] {
            let results =
                on_cores(2, || runner.compare(libraries.clone(), (2, transport), cells()))?;
            let heading = format!("{name} over {medium}");
            let sum_up = |own: &LibraryTimes| TargetResult {
                subject: format!("{heading}, {}", own.name),
                figure: RatioSummary::of_all(&results.speedups(own))
                    .map_or("a cell has no peer".into(), |it| it.describe(&results.cells)),
                target: "-".into(),
                met: None,
            };
            whole.target_results.extend(results.with_role(Role::Own).map(sum_up));
            whole.append(&heading, Section::in_unit(&results, unit, convert));
        }
    }
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_of_large_messages_is_shorter_and_its_bandwidth_counts_them_all() {
        let small = window_of(8);
        let large = window_of(16 << 20);
        assert_eq!([small.to_string(), large.to_string()], ["64 x 8 B", "4 x 16 MiB"]);
        assert_eq!((large.request_name().as_str(), large.count), ("window_4", 4 << 20));
        assert_eq!((BANDWIDTH.convert)(small, 2.0), 256.0);
    }
}
