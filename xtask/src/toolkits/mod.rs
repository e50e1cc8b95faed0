//! The compilers and headers that the GPU and RDMA plugins are built with.

mod gpu;
pub(crate) mod libclang;

use std::process::Command;

pub(crate) use gpu::{HIP, NVRTC};

use crate::{
    requirements::{Requirement, install_missing, missing, succeeds},
    workspace::{Workspace, has_program},
};

/// The mock drivers compile the kernels for the CPU.
pub(crate) const CXX: Requirement = Requirement::debian("g++", |_| has_program("c++"));
pub(crate) const PKG_CONFIG: Requirement =
    Requirement::debian("pkg-config", |_| has_program("pkg-config"));
/// Version 1.13 is that of rdma-core 35, the first with `ibv_is_fork_initialized`.
pub(crate) const VERBS: Requirement =
    Requirement::debian("libibverbs-dev", |_| has_library("libibverbs >= 1.13"));
pub(crate) const RDMACM: Requirement =
    Requirement::debian("librdmacm-dev", |_| has_library("librdmacm"));

/// What rdma-sys looks for.
pub(crate) const HEADERS_AND_LIBCLANG: &[Requirement] =
    &[PKG_CONFIG, VERBS, RDMACM, libclang::REQUIREMENT];

/// If the plugin lacks only a libclang, fetches one into the build directory, or says what to
/// install.
pub(crate) fn fetch_libclang_if_needed(workspace: &Workspace) {
    if missing(workspace, HEADERS_AND_LIBCLANG).as_deref() != Some(libclang::REQUIREMENT.name) {
        return;
    }
    if !has_program("micromamba") {
        eprintln!("xtask: to build oxccl-ib, {}", libclang::ADVICE);
    } else if let Err(error) = install_missing(workspace, [&libclang::REQUIREMENT]) {
        eprintln!("xtask: {error:#}");
    }
}

fn has_library(name: &str) -> bool {
    succeeds(Command::new("pkg-config").args(["--exists", name]))
}
