//! The libraries that take part, and how each one's job is started.

mod mpi;
mod oxccl;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

pub(crate) use mpi::{Mpi, Peer};
pub(crate) use oxccl::{HOST_LINK_BITS, Oxccl, Program};

/// What jobs are built from and started by, under the names by which they know each other.
const SOURCES: [(&str, &str); 6] = [
    ("rank.c", include_str!("../../ranks/rank.c")),
    ("mpi.c", include_str!("../../ranks/mpi.c")),
    ("nccl.c", include_str!("../../ranks/nccl.c")),
    ("nccl.h", include_str!("../../../../sdk/c/include/nccl.h")),
    ("pytorch.py", include_str!("../../ranks/pytorch.py")),
    ("hosts.sh", include_str!("../../../hosts.sh")),
];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Transport {
    /// Whatever each library does best on one host
    Shm,
    /// TCP on loopback
    Tcp,
    /// A host for each rank, on a limited link. Only oxccl can be started there.
    #[value(skip)]
    Hosts,
}

/// What all jobs of a contest have in common.
pub(crate) struct Setting<'a> {
    pub(crate) ranks: usize,
    pub(crate) transport: Transport,
    /// The ranks outnumber the cores, so each should yield while it waits.
    pub(crate) crowded: bool,
    /// The elements in each buffer.
    pub(crate) capacity: usize,
    /// The folder that [`unpack`] filled.
    pub(crate) programs: &'a Path,
}

#[derive(Clone)]
pub(crate) enum Library {
    Oxccl(Oxccl),
    Mpi(Mpi),
    /// It has threads of its own, so either way may be its faster one.
    Gloo {
        python: PathBuf,
        pinned: bool,
    },
}

impl Library {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Oxccl(oxccl) => oxccl.name(),
            Self::Mpi(mpi) => mpi.peer.name().into(),
            Self::Gloo { pinned: true, .. } => "Gloo".into(),
            Self::Gloo { pinned: false, .. } => "Gloo, not pinned".into(),
        }
    }

    pub(crate) fn is_peer(&self) -> bool {
        !matches!(self, Self::Oxccl(_))
    }

    pub(crate) fn is_pinned(&self) -> bool {
        !matches!(self, Self::Gloo { pinned: false, .. })
    }

    /// The command that starts a job whose ranks connect to `socket`. A peer's output goes to
    /// `log`; oxccl's stays visible, since its settings may ask for some.
    pub(crate) fn launcher(&self, setting: &Setting, socket: &Path, log: File) -> Result<Command> {
        let (mut command, variety) = match self {
            Self::Oxccl(oxccl) => (oxccl.launcher(setting)?, oxccl.variety()),
            Self::Mpi(mpi) => (mpi.launcher(setting)?, "private"),
            Self::Gloo { python, pinned } => {
                let mut command = oxccl_run(setting, *pinned)?;
                add_pytorch(&mut command, python, setting);
                (command, "gloo")
            }
        };
        command.arg(socket).arg(setting.capacity.to_string()).arg(variety);
        if self.is_peer() {
            command.stdout(log.try_clone()?).stderr(log);
        }
        Ok(command)
    }
}

/// Those of the `variables` that may change what oxccl does in its jobs, as `NAME=VALUE`.
pub(crate) fn inherited(variables: impl Iterator<Item = (OsString, OsString)>) -> Vec<String> {
    let describe = |(name, value): (OsString, OsString)| {
        let name = name.to_str()?;
        match name.strip_prefix("OXCCL_").or(name.strip_prefix("NCCL_"))? {
            // Each job gets its own, and the key is a secret.
            "CONF_FILE" | "JOB_KEY" => None,
            _ => Some(format!("{name}={}", value.display())),
        }
    };
    variables.filter_map(describe).collect()
}

/// Fills the folder in which the rank programs are built.
pub(crate) fn unpack(programs: &Path) -> Result<()> {
    for (name, text) in SOURCES {
        fs::write(programs.join(name), text)?;
    }
    fs::set_permissions(programs.join("hosts.sh"), fs::Permissions::from_mode(0o700))?;
    Ok(symlink(built("libnccl.so")?, programs.join("libnccl.so.2"))?)
}

/// A file that was built with this program.
fn built(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    ensure!(path.exists(), "{} is not built; run this as `cargo xtask compare`", path.display());
    Ok(path)
}

/// Builds `program` from files in its folder, unless an earlier contest did.
fn compile(compiler: &mut Command, source: &str, libraries: &[&str], program: &Path) -> Result<()> {
    if program.exists() {
        return Ok(());
    }
    let inputs = [source].into_iter().chain(libraries.iter().copied());
    compiler.arg("-O3").args(inputs.map(|name| program.with_file_name(name)));
    let output = compiler.arg("-o").arg(program).output();
    let output = output.with_context(|| format!("cannot run {:?}", compiler.get_program()))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "its rank did not compile: {}", complaint.trim());
    Ok(())
}

fn oxccl_run(setting: &Setting, pinned: bool) -> Result<Command> {
    let mut command = Command::new(built("oxccl")?);
    command.args(["run", "--np", &setting.ranks.to_string()]);
    command.args((!pinned).then_some("--no-pin")).arg("--");
    command.envs([("OXCCL_SOCKET_IFNAME", "lo"), ("GLOO_SOCKET_IFNAME", "lo")]);
    Ok(command)
}

/// Has `launcher` start the PyTorch rank, which computes on one thread as under torchrun.
fn add_pytorch(launcher: &mut Command, python: &Path, setting: &Setting) {
    launcher.arg(python).arg(setting.programs.join("pytorch.py")).env("OMP_NUM_THREADS", "1");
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
