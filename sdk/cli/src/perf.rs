//! `oxccl perf`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::{env, io};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use oxccl_perf::{Collective, DataType, Error, OneOrAll, Operator, PerfOptions, parse_size};

use crate::run::{LAUNCHED, SelfLaunch};
use crate::{positive, print_error};

const ITERATIONS: NonZeroUsize = NonZeroUsize::new(20).unwrap();
const SWEEP_FACTOR: NonZeroUsize = NonZeroUsize::new(2).unwrap();

#[derive(clap::Args)]
// As with nccl-tests, the last of a repeated flag wins.
#[command(allow_negative_numbers = true, args_override_self = true)]
pub(crate) struct Args {
    /// What to time
    #[arg(value_parser = PossibleValuesParser::new(Collective::NAMES).try_map(|name| name.parse::<Collective>()))]
    collective: Collective,
    #[command(flatten)]
    launch: SelfLaunch,
    /// Go from 8 B to 16 MiB, repeat short calls until their times are stable, and show the
    /// algorithms and transports
    #[arg(long)]
    sweep: bool,
    /// The smallest size. K, M and G are powers of 1024
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "32M", value_parser = parse_size)]
    #[arg(default_value_if("sweep", "true", "8"))]
    minbytes: usize,
    /// The largest size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "32M", value_parser = parse_size)]
    #[arg(default_value_if("sweep", "true", "16M"))]
    maxbytes: usize,
    /// Add this to each size to get the next [default: 1M]
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse_size)]
    stepbytes: Option<usize>,
    /// If more than 1, multiply each size by this instead [default: 1]
    #[arg(short = 'f', long, value_name = "N", value_parser = positive)]
    stepfactor: Option<NonZeroUsize>,
    /// Timed calls for each figure [default: 20]
    #[arg(short = 'n', long, value_name = "N", value_parser = positive)]
    iters: Option<NonZeroUsize>,
    /// Untimed calls before the timed calls
    #[arg(short, long = "warmup_iters", value_name = "N", default_value = "1", value_parser = non_negative)]
    warmup_iters: usize,
    /// Checked calls after the timed calls
    #[arg(short, long, value_name = "N", default_value = "1", value_parser = non_negative)]
    check: usize,
    #[arg(short, long, default_value = "sum", help = choices("The operator", Operator::NAMES))]
    op: OneOrAll<Operator>,
    #[arg(short, long, value_name = "TYPE", default_value = "float")]
    #[arg(help = choices("The type of the elements", DataType::NAMES))]
    datatype: OneOrAll<DataType>,
    /// The root: a rank, or all
    #[arg(short, long, default_value = "0", value_parser = root)]
    root: OneOrAll<usize>,
    /// Also write the results to FILE as JSON
    #[arg(short = 'J', long = "output_file", value_name = "FILE")]
    output_file: Option<PathBuf>,
    /// Also draw time and bus bandwidth by size in FILE, a PNG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Use oxccl's shared buffers, which peers on the same host read without a copy
    #[arg(long)]
    shared: bool,
    /// Put the buffers on GPUs: cuda or rocm. The ranks on a host take its devices in turn
    #[arg(long, value_name = "PLUGIN")]
    device: Option<String>,
    /// Capture the timed calls in a graph, and launch it N times
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value = "0", value_parser = non_negative)]
    graph_launches: usize,
}

impl Args {
    pub(crate) fn execute(self) -> u8 {
        let options = self.options();
        match self.launch.ranks() {
            Some(ranks) => match options.preflight(ranks.get()) {
                Ok(()) => self.launch.start(ranks),
                Err(error) => fail(&error, ""),
            },
            None => match oxccl::init() {
                Err(error) => fail(&error.into(), ""),
                Ok(world) => match oxccl_perf::run(&world, &options, &mut io::stdout()) {
                    Ok(()) => 0,
                    Err(error) => fail(&error, &format!("rank {}: ", world.rank())),
                },
            },
        }
    }

    fn options(&self) -> PerfOptions {
        let words = env::args_os().map(|word| word.to_string_lossy().into_owned());
        let factor =
            if self.sweep && self.stepbytes.is_none() { SWEEP_FACTOR } else { NonZeroUsize::MIN };
        PerfOptions {
            collective: self.collective,
            min_bytes: self.minbytes,
            max_bytes: self.maxbytes,
            step_bytes: self.stepbytes.unwrap_or(1 << 20),
            step_factor: self.stepfactor.unwrap_or(factor),
            iterations: self.iters.unwrap_or(ITERATIONS),
            // A graph holds every timed call, so the number of calls must stay fixed.
            repeats_short_calls: self.sweep && self.iters.is_none() && self.graph_launches == 0,
            warmup_iterations: self.warmup_iters,
            checks: self.check,
            operator: self.op,
            data_type: self.datatype,
            root: self.root,
            shared: self.shared,
            device: self.device.clone(),
            graph_launches: self.graph_launches,
            shows_algorithms: self.sweep,
            json: self.output_file.clone(),
            plot: self.plot.clone(),
            command_line: words.filter(|word| word != LAUNCHED).collect(),
        }
    }
}

/// Prints `error`, and returns the status to exit with: 2 for bad options, as from the parser.
fn fail(error: &Error, prefix: &str) -> u8 {
    print_error(format_args!("{prefix}{error}"));
    if matches!(error, Error::Options(_)) { 2 } else { 1 }
}

fn choices(subject: &str, names: &[&str]) -> String {
    format!("{subject}: {}, or all", names.join(", "))
}

fn non_negative(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "expected a whole number, 0 or more")
}

fn root(text: &str) -> Result<OneOrAll<usize>, &'static str> {
    match text {
        "all" | "-1" => Ok(OneOrAll::All),
        _ => text.parse().map(OneOrAll::One).map_err(|_| "expected a rank, or all"),
    }
}
