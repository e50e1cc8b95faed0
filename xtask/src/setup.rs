//! Installs what the plugins, the wider suites and the comparison need.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::plugins::PLUGINS;
use crate::suites::WIDER_SUITES;
use crate::workspace::{Workspace, has_program, run};

/// Something that the system must provide.
pub(crate) struct Need {
    pub(crate) debian_package: &'static str,
    pub(crate) is_met: fn() -> bool,
}

/// The MPI libraries where there is no micromamba. They are older, and come without UCC.
const DEBIAN_PEERS: &[Need] = &[
    Need { debian_package: "openmpi-bin", is_met: || has_program("mpiexec.openmpi") },
    Need { debian_package: "libopenmpi-dev", is_met: || is_installed("libopenmpi-dev") },
    Need { debian_package: "mpich", is_met: || has_program("mpiexec.mpich") },
    Need { debian_package: "libmpich-dev", is_met: || is_installed("libmpich-dev") },
];

const PYTHON_VENV: Need = Need {
    debian_package: "python3-venv",
    is_met: || succeeds(Command::new("python3").args(["-c", "import ensurepip"])),
};

pub(crate) fn install(workspace: &Workspace) -> Result<()> {
    let of_plugins = PLUGINS.iter().flat_map(|plugin| plugin.needs);
    meet(of_plugins.chain(WIDER_SUITES.iter().flat_map(|suite| suite.needs)))?;

    let peers = workspace.peers();
    for (folder, packages) in [("openmpi", &["openmpi", "ucc"][..]), ("mpich", &["mpich"])] {
        let prefix = peers.join(folder);
        if has_program("micromamba") {
            install_once(&prefix, || from_conda_forge(&prefix, packages))?;
        } else if !prefix.join(STAMP).exists() {
            meet(DEBIAN_PEERS)?;
        }
    }
    if cfg!(target_arch = "x86_64") {
        let prefix = peers.join("intel");
        install_once(&prefix, || from_pypi(&prefix, &["impi-rt", "impi-devel"]))?;
    }
    println!("The system's packages and the MPI peers are installed.");
    Ok(())
}

/// Installs the Debian packages of those needs that are not met.
fn meet<'a>(needs: impl IntoIterator<Item = &'a Need>) -> Result<()> {
    let unmet = needs.into_iter().filter(|need| !(need.is_met)());
    let packages: Vec<_> = unmet.map(|need| need.debian_package).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let is_root = fs::metadata("/proc/self")?.uid() == 0;
    ensure!(
        is_root && has_program("apt-get"),
        "install these Debian packages, or their like, as root and try again: {}",
        packages.join(" ")
    );
    run(Command::new("apt-get").args(["update", "-qq"]))?;
    run(Command::new("apt-get")
        .args(["install", "-qq", "--yes", "--no-install-recommends"])
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive"))
}

/// The file that marks a peer's folder as complete.
const STAMP: &str = ".installed";

/// Calls `install` to make the folder `prefix`, unless an earlier call got to its end.
fn install_once(prefix: &Path, install: impl FnOnce() -> Result<()>) -> Result<()> {
    if prefix.join(STAMP).exists() {
        return Ok(());
    }
    println!("Installing {}", prefix.display());
    if prefix.exists() {
        fs::remove_dir_all(prefix).with_context(|| format!("cannot clear {}", prefix.display()))?;
    }
    install()?;
    Ok(fs::write(prefix.join(STAMP), "")?)
}

fn from_conda_forge(prefix: &Path, packages: &[&str]) -> Result<()> {
    run(Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
        .arg("--prefix")
        .arg(prefix)
        .args(packages))
}

fn from_pypi(prefix: &Path, packages: &[&str]) -> Result<()> {
    meet([&PYTHON_VENV])?;
    run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
    run(Command::new(prefix.join("bin/python")).args(["-m", "pip", "install", "-q"]).args(packages))
}

fn is_installed(debian_package: &str) -> bool {
    succeeds(Command::new("dpkg").args(["--status", debian_package]))
}

fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}
