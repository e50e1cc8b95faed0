//! Runs the benchmark on one rank, over all sizes.

use std::io::{self, Write};
use std::process;
use std::time::Instant;

use oxccl::device::Device;
use oxccl::{Average, Communicator, Max, Min, Sum};
use oxccl_select::with_fallback_warnings;

use crate::case::{PerfCase, Placement};
use crate::element::{TestElement, with_type};
use crate::gpu::{PerfDevice, device_of};
use crate::memory::PerfBuffers;
use crate::options::Series;
use crate::pattern::Pattern;
use crate::plot::{self, Plot};
use crate::results::{Measurement, RankProcessInfo, RunSummary, SizeResult, WrongCounts};
use crate::{Collective, Error, PerfOptions, json, table, transports};

/// The time in seconds that repeated short calls should fill, and the maximum number of repeats.
const STEADY_SECONDS: f64 = 0.02;
const MAX_REPEATS: f64 = 1e5;

impl PerfOptions {
    /// Checks the options for a job of `ranks` ranks on this host, before any rank is started.
    ///
    /// Only the ranks check the device. A GPU's driver starts threads, and the launcher must fork.
    pub fn preflight(&self, ranks: usize) -> Result<(), Error> {
        self.validate(ranks, ranks)?;
        self.plot.as_deref().map_or(Ok(()), plot::check_writable)?;
        self.json.as_deref().map_or(Ok(()), json::check_writable)
    }
}

/// Runs the benchmark as one rank of `world`. Rank 0 writes the table to `out`, row by row.
pub fn run(world: &Communicator, options: &PerfOptions, out: &mut dyn Write) -> Result<(), Error> {
    // Most of the calls below are not those that the user asked to time.
    with_fallback_warnings(false, || run_sweep(world, options, out))
}

fn run_sweep(
    world: &Communicator,
    options: &PerfOptions,
    out: &mut dyn Write,
) -> Result<(), Error> {
    let (memory, device, mut report) = fail_if_any_rank_failed(world, prepare(world, options))?;
    let gpu = device.map(|device| PerfDevice::new(world.on_device(&device)?)).transpose()?;
    let gpu = gpu.as_ref();
    let out = if world.rank() == 0 { out } else { &mut io::sink() };
    let processes = processes(world, options, gpu)?;
    table::header(out, options, &processes)?;

    let mut sweep = Sweep { world, options, memory, gpu };
    let mut summary = RunSummary::default();
    let mut plot = options.plot.as_deref().filter(|_| world.rank() == 0).map(Plot::new);
    for series in options.series(world.size()) {
        for bytes in options.sizes() {
            let row = with_type!(series.data_type, T => sweep.row::<T>(series, bytes))?;
            table::row(out, options, &row)?;
            summary.add(&row);
            plot.iter_mut().for_each(|plot| plot.add(&row));
            if let Some(report) = &mut report {
                report.add(&row);
            }
        }
    }

    summary.transports = transports::transports(world, gpu)?;
    table::footer(out, options, &summary)?;
    if let Some(report) = report {
        report.finish(out, options, &processes, &summary)?;
    }
    plot.iter().try_for_each(|plot| plot.save(options, world.size()))?;
    // A launcher kills the job when a rank fails, so no rank may exit before the results are
    // written.
    world.barrier()?;
    match summary.wrong.elements {
        0 => Ok(()),
        wrong => Err(Error::WrongValues(wrong)),
    }
}

fn prepare(
    world: &Communicator,
    options: &PerfOptions,
) -> Result<(PerfBuffers, Option<Device>, Option<json::JsonReport>), Error> {
    let host = world.host_name(world.rank());
    let on_host = (0..world.size()).filter(|&rank| world.host_name(rank) == host).count();
    options.validate(world.size(), on_host)?;
    let memory = PerfBuffers::new(options.max_bytes, options.shared)?;
    let device = options.device.as_deref().map(|vendor| device_of(world, vendor)).transpose()?;
    // Too little memory on a device is better found now than at the last size.
    device.iter().try_for_each(|device| device.allocate::<u8>(2 * options.max_bytes).map(drop))?;
    options.plot.as_deref().filter(|_| world.rank() == 0).map_or(Ok(()), plot::check_writable)?;
    let path = options.json.as_deref().filter(|_| world.rank() == 0);
    Ok((memory, device, path.map(json::JsonReport::create).transpose()?))
}

/// Fails on every rank if `outcome` is a failure on any.
fn fail_if_any_rank_failed<T>(world: &Communicator, outcome: Result<T, Error>) -> Result<T, Error> {
    let mut first_failed = [if outcome.is_ok() { u64::MAX } else { world.rank() as u64 }];
    let shared = world.all_reduce_in_place(&mut first_failed, Min);
    let value = outcome?;
    shared?;
    match first_failed {
        [u64::MAX] => Ok(value),
        [rank] => Err(Error::Peer(rank as usize)),
    }
}

/// Every rank's process, on rank 0.
fn processes(
    world: &Communicator,
    options: &PerfOptions,
    gpu: Option<&PerfDevice>,
) -> Result<Vec<RankProcessInfo>, Error> {
    /// Host memory has no PCI address, but parsers look for one.
    const NO_BUS: &str = "0000:00:00";
    let device = match gpu.map(|gpu| gpu.ranks.device()) {
        Some(device) => {
            let function = device.pci_path().rsplit('/').next().and_then(|id| id.split_once('.'));
            (device.number(), function.map_or(NO_BUS, |id| id.0), device.name())
        }
        None => (0, NO_BUS, if options.shared { "CPU (shared buffers)" } else { "CPU" }),
    };
    let own = (process::id(), (device.0, device.1.to_owned(), device.2.to_owned()));
    let process = |(rank, (pid, device))| RankProcessInfo {
        pid,
        host: world.host_name(rank).to_owned(),
        device,
    };
    Ok(world.gather_values(&own, 0)?.into_iter().flatten().enumerate().map(process).collect())
}

struct Sweep<'a> {
    world: &'a Communicator,
    options: &'a PerfOptions,
    memory: PerfBuffers,
    gpu: Option<&'a PerfDevice>,
}

impl Sweep<'_> {
    fn row<T: TestElement>(&mut self, series: Series, limit: usize) -> Result<SizeResult, Error> {
        let Self { world, options, gpu, .. } = *self;
        let count = series.collective.count(limit, size_of::<T>(), world.size());
        let (inputs, outputs) = series.collective.blocks(world.size());
        let bytes = inputs.max(outputs) * count * size_of::<T>();
        let mut iterations = options.iterations.get();
        let mut algorithm = None;
        let mut measure = |placement: Placement| -> Result<Measurement, Error> {
            let mut case = PerfCase::<T>::new(world, &mut self.memory, series, count, placement);
            gpu.map(|gpu| case.move_to(gpu)).transpose()?;
            // Successive calls get different data, so that stale output cannot pass the check.
            let seeds = ((limit as u64 * 2 + placement as u64) << 20)..;
            let mut patterns = seeds.map(|seed| Pattern::new(seed, world.size()));
            patterns.by_ref().take(1).try_for_each(|pattern| case.fill(pattern))?;
            if options.repeats_short_calls && placement == Placement::OutOfPlace {
                // The trial is also the warm-up. Every rank must come to the same number.
                let mut trial = [time(world, options, gpu, &mut case, iterations)?];
                world.all_reduce_in_place(&mut trial, Max)?;
                iterations = iterations.max((STEADY_SECONDS / trial[0]).min(MAX_REPEATS) as usize);
            }
            let mut seconds = [time(world, options, gpu, &mut case, iterations)?];
            if series.collective != Collective::SendRecv {
                algorithm = transports::algorithm(world, gpu);
            }
            world.all_reduce_in_place(&mut seconds, Average)?;
            let [seconds] = seconds;
            let algorithm_bandwidth = bytes as f64 / 1e9 / seconds.max(f64::MIN_POSITIVE);
            Ok(Measurement {
                microseconds: seconds * 1e6,
                algorithm_bandwidth,
                bus_bandwidth: algorithm_bandwidth * series.collective.bus_factor(world.size()),
                wrong: check(
                    world,
                    gpu.filter(|_| options.graph_launches > 0),
                    &mut case,
                    patterns.take(options.checks),
                )?,
            })
        };
        let out_of_place = measure(Placement::OutOfPlace)?;
        let in_place = measure(Placement::InPlace)?;
        Ok(SizeResult { series, bytes, count, out_of_place, in_place, iterations, algorithm })
    }
}

/// The seconds that a call takes on this rank, over that many `iterations`.
fn time<T: TestElement>(
    world: &Communicator,
    options: &PerfOptions,
    gpu: Option<&PerfDevice>,
    case: &mut PerfCase<T>,
    iterations: usize,
) -> Result<f64, Error> {
    // Make one extra warm-up call, because the first call connects links and builds a plan.
    for _ in 0..=options.warmup_iterations {
        with_fallback_warnings(true, || case.call())?;
    }
    let mut calls = || (0..iterations).try_for_each(|_| case.call());
    let capturing = gpu.filter(|_| options.graph_launches > 0);
    let mut graph = capturing.map(|gpu| gpu.capture(&mut calls)).transpose()?;
    let finish = || gpu.map_or(Ok(()), PerfDevice::finish);
    finish()?;
    world.barrier()?;
    let start = Instant::now();
    match gpu.zip(graph.as_mut()) {
        Some((gpu, graph)) => (0..options.graph_launches).try_for_each(|_| gpu.launch(graph))?,
        None => calls()?,
    }
    finish()?;
    let made = iterations as f64 * options.graph_launches.max(1) as f64;
    Ok(start.elapsed().as_secs_f64() / made)
}

/// Verifies one call for each pattern, and stops at the first wrong result. With `capturing`, the
/// call is replayed from a graph.
fn check<T: TestElement>(
    world: &Communicator,
    capturing: Option<&PerfDevice>,
    case: &mut PerfCase<T>,
    patterns: impl Iterator<Item = Pattern>,
) -> Result<Option<WrongCounts>, Error> {
    let mut found = None;
    let mut graph = capturing.map(|gpu| gpu.capture(|| case.call())).transpose()?;
    for pattern in patterns {
        case.fill(pattern)?;
        match capturing.zip(graph.as_mut()) {
            Some((gpu, graph)) => gpu.launch(graph)?,
            None => case.call()?,
        }
        case.fetch()?;
        let own = case.count_wrong(pattern);
        let mut totals = [own, u64::from(own > 0)];
        world.all_reduce_in_place(&mut totals, Sum)?;
        // The totals travel through the library under test, so never report less than this rank's
        // own count.
        let wrong =
            WrongCounts { elements: totals[0].max(own), outputs: totals[1].max((own > 0).into()) };
        found = Some(wrong);
        if totals[0] > 0 {
            break;
        }
    }
    Ok(found)
}
