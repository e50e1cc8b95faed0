//! `oxccl run`.

use std::ffi::OsString;
use std::num::NonZeroUsize;

use oxccl_launch::LocalJob;

use crate::{positive, print_error};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many ranks to start
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    np: NonZeroUsize,
    /// Do not give each rank cores of its own
    #[arg(long)]
    no_pin: bool,
    /// Let the other ranks continue when a signal kills one
    #[arg(long)]
    keep_going: bool,
    /// The program that each rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    pub(crate) fn execute(mut self) -> u8 {
        let program = self.command.remove(0);
        launch(&LocalJob {
            ranks: self.np,
            pin: !self.no_pin,
            keep_going: self.keep_going,
            program,
            args: self.command,
        })
    }
}

/// Runs `job`, and returns the status to exit with.
fn launch(job: &LocalJob) -> u8 {
    job.run(|job_end| print_error(job_end)).unwrap_or_else(|error| {
        print_error(&error);
        error.status()
    })
}

/// The flag that marks the ranks which [`SelfLaunch::start`] started.
pub(crate) const LAUNCHED: &str = "--launched";

/// The flags of a command that can start its own ranks.
#[derive(clap::Args)]
pub(crate) struct SelfLaunch {
    /// Start N ranks on this host; without it, be one rank of a launcher's job
    #[arg(long, value_name = "N", value_parser = positive)]
    np: Option<NonZeroUsize>,
    /// Do not give each rank cores of its own
    #[arg(long, requires = "np")]
    no_pin: bool,
    /// Marks the ranks that `--np` started
    #[arg(long, hide = true)]
    launched: bool,
}

impl SelfLaunch {
    /// How many ranks to start, or `None` if this process is a rank.
    pub(crate) fn ranks(&self) -> Option<NonZeroUsize> {
        self.np.filter(|_| !self.launched)
    }

    /// Runs this same command again as the ranks of a job.
    pub(crate) fn start(&self, ranks: NonZeroUsize) -> u8 {
        let mut args: Vec<_> = std::env::args_os().skip(1).collect();
        args.insert(1, LAUNCHED.into());
        let pin = !self.no_pin;
        match std::env::current_exe() {
            Ok(program) => {
                launch(&LocalJob { ranks, pin, keep_going: false, program: program.into(), args })
            }
            Err(error) => {
                print_error(format_args!("cannot find this program to start its ranks: {error}"));
                1
            }
        }
    }
}
