//! `oxccl plugin`.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use oxccl::Config;
use oxccl_conformance::Options;
use oxccl_perf::parse_size;

use crate::{check::check_plugin, fail, new_plugin, print_error};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write a working plugin, as a new crate
    New(new_plugin::Args),
    /// Check that a plugin follows the rules of its traits, and name the rules that it breaks
    Check(Check),
}

#[derive(clap::Args)]
pub(crate) struct Check {
    /// The plugin's .so
    file: PathBuf,
    /// How long a call may take, or a transfer may go without progress
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "10")]
    patience: Duration,
    /// The largest message or buffer
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    #[arg(default_value_t = Options::default().largest)]
    largest: usize,
    /// How many connections are open at once
    #[arg(long, value_name = "N", default_value_t = Options::default().connections)]
    connections: usize,
    /// Prove an algorithm's plans for these numbers of ranks, in place of samples up to 1024
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    ranks: Vec<usize>,
    /// Try only these rules or groups, such as net.order,shm
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    rules: Vec<String>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    number.ok_or("expected a number of seconds")
}

impl Command {
    pub(crate) fn execute(self) -> u8 {
        match self {
            Self::New(args) => args.write().map_or_else(|error| fail(&error), |()| 0),
            Self::Check(check) => check.execute(),
        }
    }
}

impl Check {
    fn execute(self) -> u8 {
        let Self { file, patience, largest, connections, ranks, rules } = self;
        let mut options = Options::default();
        options.patience = patience;
        options.largest = largest;
        options.connections = connections;
        options.ranks = ranks;
        options.rules = rules;
        // Ignore write errors: the exit status still reports the result.
        let show = |verdict: &_| _ = writeln!(io::stdout(), "{verdict}");
        match check_plugin(&Config::new(), &file, options, show).map(|report| report.broken()) {
            Ok(broken) if broken.is_empty() => 0,
            Ok(broken) => {
                print_error(format_args!("the plugin breaks {}", broken.join(", ")));
                1
            }
            Err(error) => fail(&error),
        }
    }
}
