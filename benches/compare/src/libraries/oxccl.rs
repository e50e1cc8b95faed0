//! The forms in which oxccl takes part.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{Setting, Transport, add_pytorch, built, compile, oxccl_run};

/// The bits a second that a link between hosts carries, each way.
pub(crate) const HOST_LINK_BITS: f64 = 1e9;

#[derive(Clone, Default)]
pub(crate) struct Oxccl {
    pub(crate) program: Program,
    pub(crate) shared_buffers: bool,
    /// Variables for this job alone.
    pub(crate) settings: Vec<(String, String)>,
}

/// What its ranks run.
#[derive(Clone, Default)]
pub(crate) enum Program {
    #[default]
    Rust,
    /// Another build of the Rust rank, and its number among those.
    Build(PathBuf, usize),
    C,
    /// The PyTorch rank, in this Python.
    Torch(PathBuf),
}

impl Oxccl {
    pub(super) fn name(&self) -> String {
        let mut words = vec!["oxccl".to_owned()];
        match &self.program {
            Program::Rust | Program::Torch(_) => {}
            Program::Build(_, number) => words.push(format!("build {number}")),
            Program::C => words.push("C".into()),
        }
        words.extend(self.shared_buffers.then(|| "shared".into()));
        let short = |(name, value): &(String, String)| {
            format!("{}={value}", name.trim_start_matches("OXCCL_"))
        };
        words.extend(self.settings.iter().map(short));
        words.join(", ")
    }

    /// Whether it is there to be held against plain oxccl.
    pub(crate) fn is_variant(&self) -> bool {
        matches!(self.program, Program::Build(..)) || !self.settings.is_empty()
    }

    /// The last argument of its ranks.
    pub(super) fn variety(&self) -> &'static str {
        match self.program {
            Program::Torch(_) => "oxccl",
            _ if self.shared_buffers => "shared",
            _ => "private",
        }
    }

    /// The command that starts a job, but for the arguments of its ranks.
    pub(super) fn launcher(&self, setting: &Setting) -> Result<Command> {
        let mut command = oxccl_run(setting, true)?;
        match setting.transport {
            Transport::Shm => {}
            Transport::Tcp => {
                command.envs([("OXCCL_SHM_DISABLE", "1"), ("OXCCL_P2P_DISABLE", "1")]);
            }
            Transport::Hosts => {
                command = Command::new(setting.programs.join("hosts.sh"));
                command.args([&setting.ranks.to_string(), "1", &format!("{HOST_LINK_BITS}bit")]);
            }
        }
        match &self.program {
            Program::Rust => _ = command.arg(built("oxccl-compare-rank")?),
            Program::Build(path, _) => _ = command.arg(std::path::absolute(path)?),
            Program::C => {
                let program = setting.programs.join("nccl");
                compile(&mut Command::new("cc"), "nccl.c", &["libnccl.so.2"], &program)?;
                command.arg(program).env("LD_LIBRARY_PATH", setting.programs);
                // `ncclMemAlloc` gives shared buffers only to a rank that has no GPU.
                command.envs([("CUDA_VISIBLE_DEVICES", "-1"), ("HIP_VISIBLE_DEVICES", "-1")]);
            }
            Program::Torch(python) => add_pytorch(&mut command, python, setting),
        }
        command.env("OXCCL_CONF_FILE", "none").envs(self.settings.iter().cloned());
        Ok(command)
    }
}
