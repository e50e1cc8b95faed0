//! The libraries that are compared, and the commands that start their jobs.

mod floor;
mod interposer;
mod mpi;
mod oxccl;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

pub(crate) use floor::Floor;
pub(crate) use interposer::{CallCounts, Interposed};
pub(crate) use mpi::{Mpi, MpiKind};
pub(crate) use oxccl::{HOST_LINK_BITS, Oxccl, RankProgram};

/// The sources of the rank programs and the launch script, under the file names by which they
/// include each other.
const SOURCES: [(&str, &str); 13] = [
    ("rank.c", include_str!("../../ranks/rank.c")),
    ("work.c", include_str!("../../ranks/work.c")),
    ("mpi.c", include_str!("../../ranks/mpi.c")),
    ("nccl.c", include_str!("../../ranks/nccl.c")),
    ("floor.c", include_str!("../../ranks/floor.c")),
    ("floor_tcp.c", include_str!("../../ranks/floor_tcp.c")),
    ("loops.c", include_str!("../../ranks/loops.c")),
    ("oneccl.c", include_str!("../../ranks/oneccl.c")),
    ("oneccl_calls.cpp", include_str!("../../ranks/oneccl_calls.cpp")),
    ("nccl.h", include_str!("../../../../sdk/c/include/nccl.h")),
    ("pytorch.py", include_str!("../../ranks/pytorch.py")),
    ("models.py", include_str!("../../ranks/models.py")),
    ("hosts.sh", include_str!("../../../hosts.sh")),
];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum JobTransport {
    /// Each library's best transport within one host
    Shm,
    /// TCP on loopback
    Tcp,
    /// One simulated host for each rank, on a rate-limited link. The MPI libraries lack this.
    #[value(skip)]
    Hosts,
}

/// What all jobs of one comparison share.
pub(crate) struct JobConfig<'a> {
    pub(crate) ranks: usize,
    pub(crate) transport: JobTransport,
    /// The ranks outnumber the cores, so each should yield while it waits.
    pub(crate) oversubscribed: bool,
    /// The elements in each buffer.
    pub(crate) capacity: usize,
    /// The directory that [`unpack`] filled.
    pub(crate) programs: &'a Path,
}

#[derive(Clone)]
pub(crate) enum Library {
    Oxccl(Oxccl),
    Mpi(Mpi),
    Interposed(Interposed),
    Floor(Floor),
    /// Gloo has threads of its own, so it is timed both pinned and not pinned.
    Gloo {
        python: PathBuf,
        pinned: bool,
    },
}

impl Library {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Oxccl(oxccl) => oxccl.name(),
            Self::Mpi(mpi) => mpi.name().into(),
            Self::Interposed(interposed) => format!("oxccl on {}", interposed.mpi.name()),
            Self::Floor(_) => "floor".into(),
            Self::Gloo { pinned: true, .. } => "Gloo".into(),
            Self::Gloo { pinned: false, .. } => "Gloo, not pinned".into(),
        }
    }

    pub(crate) fn is_peer(&self) -> bool {
        !matches!(self, Self::Oxccl(_) | Self::Interposed(_) | Self::Floor(_))
    }

    pub(crate) fn is_pinned(&self) -> bool {
        !matches!(self, Self::Gloo { pinned: false, .. })
    }

    /// The command that starts a job whose ranks connect to `socket`. MPI's and Gloo's output goes
    /// to `log`. oxccl's output stays visible, because `--setting` may turn on its debug log.
    pub(crate) fn launcher(&self, config: &JobConfig, socket: &Path, log: File) -> Result<Command> {
        let (mut command, rank_argument) = match self {
            Self::Oxccl(oxccl) => (oxccl.launcher(config)?, oxccl.rank_argument()),
            Self::Mpi(mpi) => (mpi.launcher(config, &[])?, "private"),
            Self::Interposed(interposed) => (interposed.launcher(config)?, "private"),
            Self::Floor(floor) => {
                (floor.launcher(config)?, if floor.shared_buffers { "shared" } else { "private" })
            }
            Self::Gloo { python, pinned } => {
                let mut command = start_ranks(config, *pinned)?;
                add_pytorch(&mut command, python, config);
                (command, "gloo")
            }
        };
        command.arg(socket).arg(config.capacity.to_string()).arg(rank_argument);
        if !matches!(self, Self::Oxccl(_)) {
            command.stdout(log.try_clone()?).stderr(log);
        }
        Ok(command)
    }
}

/// The `variables` that may change oxccl's behaviour in the jobs, as `NAME=VALUE`.
pub(crate) fn inherited(variables: impl Iterator<Item = (OsString, OsString)>) -> Vec<String> {
    let describe = |(name, value): (OsString, OsString)| {
        let name = name.to_str()?;
        match name.strip_prefix("OXCCL_").or(name.strip_prefix("NCCL_"))? {
            // Each job gets its own value of these two, and the key is a secret.
            "CONF_FILE" | "JOB_KEY" => None,
            _ => Some(format!("{name}={}", value.display())),
        }
    };
    variables.filter_map(describe).collect()
}

/// Writes the sources of the rank programs into the directory `programs`.
pub(crate) fn unpack(programs: &Path) -> Result<()> {
    for (name, text) in SOURCES {
        fs::write(programs.join(name), text)?;
    }
    fs::set_permissions(programs.join("hosts.sh"), fs::Permissions::from_mode(0o700))?;
    Ok(symlink(built("libnccl.so")?, programs.join("libnccl.so.2"))?)
}

/// The path of a file that cargo built next to this program.
pub(crate) fn built(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    ensure!(path.exists(), "{} is not built; run this as `cargo xtask compare`", path.display());
    Ok(path)
}

/// Compiles `program` from files in its directory, unless it already exists.
fn compile(compiler: &mut Command, source: &str, libraries: &[&str], program: &Path) -> Result<()> {
    if program.exists() {
        return Ok(());
    }
    let inputs = [source].into_iter().chain(libraries.iter().copied());
    compiler.arg("-O3").args(inputs.map(|name| program.with_file_name(name)));
    let output = compiler.arg("-o").arg(program).output();
    let output = output.with_context(|| format!("cannot run {:?}", compiler.get_program()))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "its rank did not compile: {}", stderr.trim());
    Ok(())
}

/// The launcher of oxccl's and Gloo's jobs, without the rank program.
fn start_ranks(config: &JobConfig, pinned: bool) -> Result<Command> {
    if config.transport == JobTransport::Hosts {
        let mut command = Command::new(config.programs.join("hosts.sh"));
        command.args([&config.ranks.to_string(), "1", &format!("{HOST_LINK_BITS}bit")]);
        command.env("GLOO_SOCKET_IFNAME", "eth0");
        return Ok(command);
    }
    let mut command = Command::new(built("oxccl")?);
    command.args(["run", "--np", &config.ranks.to_string()]);
    command.args((!pinned).then_some("--no-pin")).arg("--");
    command.envs([("OXCCL_SOCKET_IFNAME", "lo"), ("GLOO_SOCKET_IFNAME", "lo")]);
    Ok(command)
}

/// Adds the PyTorch rank program to `launcher`. It computes on one thread, as under torchrun.
fn add_pytorch(launcher: &mut Command, python: &Path, config: &JobConfig) {
    launcher.arg(python).arg(config.programs.join("pytorch.py"));
    launcher.envs([("OMP_NUM_THREADS", "1"), ("HF_HUB_OFFLINE", "1"), ("OXCCL_REPLACE_GLOO", "0")]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inherited_settings_are_listed_but_not_the_key() {
        let names = ["PATH", "NCCL_ALGO", "OXCCL_JOB_KEY", "NCCL_CONF_FILE", "OXCCL_CHECKSUM"];
        let variables = names.into_iter().map(|name| (name.into(), "1".into()));
        assert_eq!(inherited(variables), ["NCCL_ALGO=1", "OXCCL_CHECKSUM=1"]);
    }
}
