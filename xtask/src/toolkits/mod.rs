//! The compilers and headers that the GPU and RDMA plugins are built with.

mod gpu;
pub(crate) mod libclang;

use std::process::Command;

pub(crate) use gpu::{HIP, NVRTC};

use crate::{
    needs::{Need, lacking, meet, succeeds},
    workspace::{Workspace, has_program},
};

/// The stand-ins compile the kernels for the CPU.
pub(crate) const CXX: Need = Need::debian("g++", |_| has_program("c++"));
pub(crate) const PKG_CONFIG: Need = Need::debian("pkg-config", |_| has_program("pkg-config"));
/// Version 1.13 is that of rdma-core 35, the first with `ibv_is_fork_initialized`.
pub(crate) const VERBS: Need =
    Need::debian("libibverbs-dev", |_| has_library("libibverbs >= 1.13"));
pub(crate) const RDMACM: Need = Need::debian("librdmacm-dev", |_| has_library("librdmacm"));

/// What rdma-sys looks for.
pub(crate) const HEADERS_AND_LIBCLANG: &[Need] = &[PKG_CONFIG, VERBS, RDMACM, libclang::NEED];

/// If the plugin lacks only a libclang, fetches one into the build folder, or says what to install.
pub(crate) fn offer_libclang(workspace: &Workspace) {
    if lacking(workspace, HEADERS_AND_LIBCLANG).as_deref() != Some(libclang::NEED.name) {
        return;
    }
    if !has_program("micromamba") {
        eprintln!("xtask: to build oxccl-ib, {}", libclang::ADVICE);
    } else if let Err(error) = meet(workspace, [&libclang::NEED]) {
        eprintln!("xtask: {error:#}");
    }
}

fn has_library(name: &str) -> bool {
    succeeds(Command::new("pkg-config").args(["--exists", name]))
}
