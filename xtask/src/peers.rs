//! Installs the MPI libraries that oxccl is compared with, and launched by.

use anyhow::Result;

use crate::{
    requirements::{
        Requirement, from_conda_forge, from_pypi, install_missing, install_once, is_complete,
        is_installed,
    },
    workspace::{Workspace, has_program},
};

/// Each directory of peers, and its packages. The comparison's settings are chosen for these
/// versions.
const CONDA_PEERS: [(&str, &[&str]); 2] = [
    ("openmpi", &["openmpi==5.0.11", "ucc==1.8.0", "ucx==1.22.0"]),
    ("mpich", &["mpich==5.0.2", "ucx==1.22.0"]),
];
const INTEL_MPI: &[&str] = &["impi-rt==2021.18.1", "impi-devel==2021.18.1"];
/// Later releases of these packages need `libccl.so.2`, which they do not include.
const ONECCL: &[&str] = &["oneccl-cpu==2021.16.2", "oneccl-cpu-devel==2021.16.2"];

/// Debian's MPI libraries, which are the peers where there is no micromamba. They are older, and
/// come without UCC.
pub(crate) const DEBIAN_PEERS: &[Requirement] = &[
    Requirement::debian("openmpi-bin", |_| has_program("mpiexec.openmpi")),
    Requirement::debian("libopenmpi-dev", |_| is_installed("libopenmpi-dev")),
    Requirement::debian("mpich", |_| has_program("mpiexec.mpich")),
    Requirement::debian("libmpich-dev", |_| is_installed("libmpich-dev")),
];

pub(crate) fn install(workspace: &Workspace) -> Result<()> {
    let peers = workspace.peers();
    for (directory, packages) in CONDA_PEERS {
        let prefix = peers.join(directory);
        if has_program("micromamba") {
            install_once(&prefix, packages, || from_conda_forge(&prefix, packages))?;
        } else if !is_complete(&prefix, packages) {
            install_missing(workspace, DEBIAN_PEERS)?;
        }
    }
    if cfg!(target_arch = "x86_64") {
        let prefix = peers.join("intel");
        install_once(&prefix, INTEL_MPI, || from_pypi(workspace, &prefix, INTEL_MPI))?;
        let prefix = peers.join("oneccl");
        let packages = [INTEL_MPI, ONECCL].concat();
        install_once(&prefix, &packages, || from_pypi(workspace, &prefix, &packages))?;
    }
    Ok(())
}
