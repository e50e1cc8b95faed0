//! `oxccl hp2p`.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command};
use oxccl_hp2p::{Error, Hp2pOptions, KEYS, OptionKey, RunOutcome};

use crate::print_error;
use crate::run::SelfLaunch;

#[derive(clap::Args)]
// As with HP2P, the last of a repeated flag wins.
#[command(allow_negative_numbers = true, args_override_self = true)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    tool: Option<Tool>,
    #[command(flatten)]
    launch: SelfLaunch,
    /// Read `key = value` lines whose keys are the long flags. Flags override the file
    #[arg(short = 'i', long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Subcommand)]
enum Tool {
    /// Draw a report as a PNG, or turn it into another format
    Render {
        /// A report in HTML, JSON or the binary layout, which may be HP2P's own
        file: PathBuf,
        /// The file to write, whose extension is png, html, json or bin
        #[arg(short, long, value_name = "FILE", default_value = "output.png")]
        output: PathBuf,
    },
}

/// The benchmark's options that were given as flags, with values that they accept.
struct Flags(Vec<(&'static OptionKey, String)>);

fn flag(key: &'static OptionKey) -> Arg {
    let check = |text: &str| (key.set)(&mut Hp2pOptions::default(), text).map(|()| text.to_owned());
    let flag = Arg::new(key.name).short(key.flag).long(key.name).help(key.help).value_parser(check);
    // HP2P's README documents `-c` under its old letter, `-b`.
    let flag = flag.short_aliases((key.flag == Some('c')).then_some('b'));
    match key.value_name {
        Some(name) => flag.value_name(name),
        None => flag.value_name("0|1").num_args(0..=1).default_missing_value("1"),
    }
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(KEYS.iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given =
            |key: &'static OptionKey| Some((key, matches.get_one::<String>(key.name)?.clone()));
        Ok(Self(KEYS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| self.0.extend(flags.0))
    }
}

impl Args {
    pub(crate) fn execute(self) -> u8 {
        self.try_execute().unwrap_or_else(|error| fail(&error, ""))
    }

    fn try_execute(&self) -> Result<u8, Error> {
        if let Some(Tool::Render { file, output }) = &self.tool {
            return oxccl_hp2p::render(file, output).map(|()| 0);
        }
        oxccl_hp2p::ignore_early_requests();
        let mut options = Hp2pOptions::default();
        let warnings = self.config.as_ref().map(|path| options.read(path)).transpose()?;
        for (key, value) in &self.flags.0 {
            (key.set)(&mut options, value).map_err(Error::Options)?;
        }
        if let Some(ranks) = self.launch.ranks() {
            options.preflight(ranks.get())?;
            return Ok(self.launch.start(ranks));
        }
        let world = oxccl_hp2p::join(&options)?;
        for warning in warnings.iter().flatten().filter(|_| world.rank() == 0) {
            print_error(format_args!("warning: {warning}"));
        }
        Ok(match oxccl_hp2p::run(&world, &options) {
            Ok(RunOutcome::Passed) => 0,
            Ok(RunOutcome::WrongMessages) => 1,
            Ok(RunOutcome::Outliers) => 3,
            Ok(RunOutcome::Stopped(signal)) => 128 + signal as u8,
            Err(error) => fail(&error, &format!("rank {}: ", world.rank())),
        })
    }
}

/// Prints `error`, and returns the status to exit with: 2 for bad input, as from the parser.
fn fail(error: &Error, prefix: &str) -> u8 {
    print_error(format_args!("{prefix}{error}"));
    if matches!(error, Error::Options(_) | Error::Read { .. }) { 2 } else { 1 }
}
