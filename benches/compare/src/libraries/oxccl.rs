//! The configurations in which oxccl is timed.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{JobConfig, JobTransport, add_pytorch, built, compile, start_ranks};

/// The rate of a link between simulated hosts, in bits per second in each direction.
pub(crate) const HOST_LINK_BITS: f64 = 1e9;

#[derive(Clone, Default)]
pub(crate) struct Oxccl {
    pub(crate) program: RankProgram,
    pub(crate) shared_buffers: bool,
    /// Variables for this job alone.
    pub(crate) settings: Vec<(String, String)>,
}

/// The program that the ranks run.
#[derive(Clone, Default)]
pub(crate) enum RankProgram {
    #[default]
    Rust,
    /// Another build of the Rust rank program, and its number in the table.
    Build(PathBuf, usize),
    C,
    /// The PyTorch rank, in this Python.
    Torch(PathBuf),
}

impl Oxccl {
    pub(super) fn name(&self) -> String {
        let mut words = vec!["oxccl".to_owned()];
        match &self.program {
            RankProgram::Rust | RankProgram::Torch(_) => {}
            RankProgram::Build(_, number) => words.push(format!("build {number}")),
            RankProgram::C => words.push("C".into()),
        }
        words.extend(self.shared_buffers.then(|| "shared".into()));
        let short = |(name, value): &(String, String)| {
            format!("{}={value}", name.trim_start_matches("OXCCL_"))
        };
        words.extend(self.settings.iter().map(short));
        words.join(", ")
    }

    /// Whether this is a variant to compare with default oxccl.
    pub(crate) fn is_variant(&self) -> bool {
        matches!(self.program, RankProgram::Build(..)) || !self.settings.is_empty()
    }

    /// The last argument of the rank program.
    pub(super) fn rank_argument(&self) -> &'static str {
        match self.program {
            RankProgram::Torch(_) => "oxccl",
            _ if self.shared_buffers => "shared",
            _ => "private",
        }
    }

    /// The command that starts a job, without the arguments of its ranks.
    pub(super) fn launcher(&self, config: &JobConfig) -> Result<Command> {
        let mut command = start_ranks(config, true)?;
        if config.transport == JobTransport::Tcp {
            command.envs([("OXCCL_SHM_DISABLE", "1"), ("OXCCL_P2P_DISABLE", "1")]);
        }
        match &self.program {
            RankProgram::Rust => _ = command.arg(built("oxccl-compare-rank")?),
            RankProgram::Build(path, _) => _ = command.arg(std::path::absolute(path)?),
            RankProgram::C => {
                let program = config.programs.join("nccl");
                compile(&mut Command::new("cc"), "nccl.c", &["libnccl.so.2"], &program)?;
                command.arg(program).env("LD_LIBRARY_PATH", config.programs);
                // `ncclMemAlloc` gives shared buffers only to a rank that has no GPU.
                command.envs([("CUDA_VISIBLE_DEVICES", "-1"), ("HIP_VISIBLE_DEVICES", "-1")]);
            }
            RankProgram::Torch(python) => add_pytorch(&mut command, python, config),
        }
        command.env("OXCCL_CONF_FILE", "none").envs(self.settings.iter().cloned());
        Ok(command)
    }
}
