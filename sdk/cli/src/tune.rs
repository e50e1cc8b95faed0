//! `oxccl tune`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use oxccl_chart::file;
use oxccl_perf::parse_size;
use oxccl_tune::{Timing, TuningResult, tune};

use crate::{fail, print_error, run::SelfLaunch};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    launch: SelfLaunch,
    /// Where rank 0 writes the file for OXCCL_TUNING_FILE
    #[arg(short, long, value_name = "FILE", default_value = "oxccl-tuning.json")]
    output: PathBuf,
    /// Only compare the automatic choice with the fastest; write no file
    #[arg(long, conflicts_with = "output")]
    check: bool,
    /// The collectives to measure, instead of all
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    collectives: Vec<String>,
    /// Bytes of the larger buffer; K, M and G are powers of 1024
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,128,1K,4K,16K,64K,256K,1M,4M,16M")]
    sizes: Vec<usize>,
    /// List everything that was tried
    #[arg(long)]
    verbose: bool,
}

fn describe(timing: &Timing) -> String {
    let Timing { algorithm, protocol, chunk_bytes, seconds, .. } = timing;
    format!("{algorithm:<12} {protocol:<6} {:>5}K {:>11.2}", chunk_bytes >> 10, seconds * 1e6)
}

impl Args {
    pub(crate) fn execute(self) -> u8 {
        match self.launch.ranks() {
            Some(ranks) => self.launch.start(ranks),
            None => match self.tune().map_err(|error| error.downcast::<oxccl::Error>()) {
                Ok(()) => 0,
                Err(Ok(error)) => fail(&error),
                Err(Err(other)) => {
                    print_error(other);
                    1
                }
            },
        }
    }

    fn tune(&self) -> Result<(), Box<dyn std::error::Error>> {
        let world = oxccl::init()?;
        let writes = world.rank() == 0 && !self.check;
        let unwritable = |error| format!("cannot write {}: {error}", self.output.display());
        if writes {
            file::check(&self.output).map_err(unwritable)?;
        }
        // Ignore write errors, so that a closed pipe does not lose the measurements.
        let print_line =
            |line: String| _ = (world.rank() == 0).then(|| writeln!(io::stdout(), "{line}"));
        let columns =
            |title| format!("{title:<12} {:<6} {:>6} {:>11}", "proto", "chunk", "time (us)");
        let automatic = columns("automatic");
        let fastest = columns("fastest");
        let heading = format!(
            "{:<14} {:>10}  {automatic} {:>11}  {fastest} {:>6}",
            "collective", "bytes", "simulated", "ratio"
        );
        let mut ratios = Vec::new();
        let report = |TuningResult {
                          collective,
                          bytes,
                          automatic,
                          simulated,
                          tried,
                          ratio,
                          ..
                      }: &TuningResult| {
            if ratios.is_empty() {
                print_line(heading.clone());
            }
            let simulated = simulated.map_or("-".into(), |seconds| format!("{:.2}", seconds * 1e6));
            let automatic = describe(automatic);
            let fastest = describe(&tried[0]);
            print_line(format!(
                "{collective:<14} {bytes:>10}  {automatic} {simulated:>11}  {fastest} \
                     {ratio:>6.2}"
            ));
            tried
                .iter()
                .skip(1)
                .filter(|_| self.verbose)
                .for_each(|t| print_line(format!("{:80}{}", "", describe(t))));
            ratios.push(*ratio);
        };
        let collectives: Vec<&str> = self.collectives.iter().map(String::as_str).collect();
        let tuning = tune(&world, &collectives, &self.sizes, report)?;
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let worst = ratios.iter().copied().fold(1.0, f64::max);
        print_line(format!(
            "The automatic choice took {mean:.2} times the fastest (geometric mean), and \
             {worst:.2} at worst."
        ));
        if writes {
            file::save(&self.output, tuning.as_bytes()).map_err(unwritable)?;
            print_line(format!(
                "To use the fastest, set OXCCL_TUNING_FILE={} on every rank.",
                self.output.display()
            ));
        }
        Ok(())
    }
}
