//! Takes one rank through a run.

use std::io::{self, Write};
use std::process;
use std::time::Instant;

use oxccl::{Average, Communicator, Min, Sum};

use crate::case::{Case, Placement};
use crate::element::{Element, with_type};
use crate::memory::Memory;
use crate::options::Series;
use crate::pattern::Pattern;
use crate::results::{Figures, Process, Row, Summary, Wrong};
use crate::{Error, Options, json, table};

/// Runs the benchmark as one rank of `world`. Rank 0 writes the table to `out`, row by row.
pub fn run(world: &Communicator, options: &Options, out: &mut dyn Write) -> Result<(), Error> {
    let (memory, mut report) = agree(world, prepare(world, options))?;
    let out = if world.rank() == 0 { out } else { &mut io::sink() };
    let processes = processes(world)?;
    table::header(out, options, &processes)?;

    let mut bench = Bench { world, options, memory };
    let mut summary = Summary::default();
    for series in options.series(world.size()) {
        for bytes in options.sizes() {
            let row = with_type!(series.data_type, T => bench.row::<T>(series, bytes))?;
            table::row(out, &row)?;
            summary.add(&row);
            if let Some(report) = &mut report {
                report.add(&row, options);
            }
        }
    }

    table::footer(out, options, &summary)?;
    if let Some(report) = report {
        report.finish(out, options, &processes, &summary)?;
    }
    // A launcher ends the job when a rank fails, so none may before the results are out.
    world.barrier()?;
    match summary.wrong.elements {
        0 => Ok(()),
        wrong => Err(Error::WrongValues(wrong)),
    }
}

fn prepare(
    world: &Communicator,
    options: &Options,
) -> Result<(Memory, Option<json::Report>), Error> {
    let host = world.host_name(world.rank());
    let on_host = (0..world.size()).filter(|&rank| world.host_name(rank) == host).count();
    options.validate(world.size(), on_host)?;
    let memory = Memory::new(options.max_bytes, options.shared)?;
    let path = options.json.as_deref().filter(|_| world.rank() == 0);
    Ok((memory, path.map(json::Report::create).transpose()?))
}

/// Fails on every rank if `outcome` is a failure on any.
fn agree<T>(world: &Communicator, outcome: Result<T, Error>) -> Result<T, Error> {
    let mut first_failed = [if outcome.is_ok() { u64::MAX } else { world.rank() as u64 }];
    let shared = world.all_reduce_in_place(&mut first_failed, Min);
    let value = outcome?;
    shared?;
    match first_failed {
        [u64::MAX] => Ok(value),
        [rank] => Err(Error::Peer(rank as usize)),
    }
}

fn processes(world: &Communicator) -> Result<Vec<Process>, Error> {
    let mut pids = vec![0; world.size()];
    world.all_gather(&[process::id()], &mut pids)?;
    let process = |(rank, pid)| Process { pid, host: world.host_name(rank).to_owned() };
    Ok(pids.into_iter().enumerate().map(process).collect())
}

struct Bench<'a> {
    world: &'a Communicator,
    options: &'a Options,
    memory: Memory,
}

impl Bench<'_> {
    fn row<T: Element>(&mut self, series: Series, limit: usize) -> Result<Row, Error> {
        let Self { world, options, .. } = *self;
        let count = series.collective.count(limit, size_of::<T>(), world.size());
        let (inputs, outputs) = series.collective.blocks(world.size());
        let bytes = inputs.max(outputs) * count * size_of::<T>();
        let mut measure = |placement: Placement| -> Result<Figures, Error> {
            let mut case = Case::<T>::new(world, &mut self.memory, series, count, placement);
            // Successive calls get different data, so that what one left behind cannot pass.
            let seeds = ((limit as u64 * 2 + placement as u64) << 20)..;
            let mut patterns = seeds.map(|seed| Pattern::new(seed, world.size()));
            patterns.by_ref().take(1).for_each(|pattern| case.fill(pattern));
            let seconds = time(world, options, &mut case)?;
            let algorithm_bandwidth = bytes as f64 / 1e9 / seconds.max(f64::MIN_POSITIVE);
            Ok(Figures {
                microseconds: seconds * 1e6,
                algorithm_bandwidth,
                bus_bandwidth: algorithm_bandwidth * series.collective.bus_factor(world.size()),
                wrong: check(world, &mut case, patterns.take(options.checks))?,
            })
        };
        let out_of_place = measure(Placement::OutOfPlace)?;
        Ok(Row { series, bytes, count, out_of_place, in_place: measure(Placement::InPlace)? })
    }
}

/// The seconds that a call takes, averaged over ranks.
fn time<T: Element>(
    world: &Communicator,
    options: &Options,
    case: &mut Case<T>,
) -> Result<f64, Error> {
    // One call more than asked for, since the first of a kind sets up links and a plan.
    for _ in 0..=options.warmup_iterations {
        case.call()?;
    }
    world.barrier()?;
    let start = Instant::now();
    for _ in 0..options.iterations.get() {
        case.call()?;
    }
    let mut seconds = [start.elapsed().as_secs_f64() / options.iterations.get() as f64];
    world.all_reduce_in_place(&mut seconds, Average)?;
    Ok(seconds[0])
}

/// Makes a call with each pattern, until one comes out wrong.
fn check<T: Element>(
    world: &Communicator,
    case: &mut Case<T>,
    patterns: impl Iterator<Item = Pattern>,
) -> Result<Option<Wrong>, Error> {
    let mut found = None;
    for pattern in patterns {
        case.fill(pattern);
        case.call()?;
        let own = case.count_wrong(pattern);
        let mut totals = [own, u64::from(own > 0)];
        world.all_reduce_in_place(&mut totals, Sum)?;
        // The library under test carries the totals, so it is not trusted to keep this rank's.
        let wrong =
            Wrong { elements: totals[0].max(own), outputs: totals[1].max((own > 0).into()) };
        found = Some(wrong);
        if totals[0] > 0 {
            break;
        }
    }
    Ok(found)
}
