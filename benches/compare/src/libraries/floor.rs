//! The floors: hand-written loops with no library, which show what the machine can do.

use std::process::Command;

use anyhow::Result;

use super::{JobConfig, JobTransport, compile, start_ranks};
use crate::cell::{BenchCase, COLLECTIVES};

#[derive(Clone, Copy)]
pub(crate) struct Floor {
    pub(crate) shared_buffers: bool,
}

impl Floor {
    /// The floor of a table, if there is one for all its `cells`.
    pub(crate) fn of(
        job_shape: (usize, JobTransport),
        cells: &[BenchCase],
        shared_buffers: bool,
    ) -> Option<Self> {
        let collectives = match job_shape {
            (2, JobTransport::Shm) => COLLECTIVES,
            (2, JobTransport::Tcp) | (..=64, JobTransport::Shm) => &COLLECTIVES[..1],
            _ => &[],
        };
        cells.iter().all(|cell| collectives.contains(&cell.work)).then_some(Self { shared_buffers })
    }

    /// The command that starts a job, without the arguments of its ranks.
    pub(super) fn launcher(self, config: &JobConfig) -> Result<Command> {
        let name = if config.transport == JobTransport::Tcp { "floor_tcp" } else { "floor" };
        let program = config.programs.join(name);
        let mut compiler = Command::new("cc");
        compiler.args(["-march=native", "-fno-builtin"]);
        compiler.args(cfg!(target_arch = "x86_64").then_some("-mprefer-vector-width=512"));
        compile(&mut compiler, &format!("{name}.c"), &[], &program)?;
        let mut command = start_ranks(config, true)?;
        command.arg(program);
        Ok(command)
    }
}
