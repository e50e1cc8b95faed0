//! oxccl's own plugins, and which of them this machine can build.

use crate::{
    requirements::{Requirement, missing},
    toolkits,
    workspace::Workspace,
};

/// The package that has each plugin's shared object as an example.
pub(crate) const FILES: &str = "oxccl-plugin-files";

/// One of oxccl's own plugins.
pub(crate) struct OwnPlugin {
    pub(crate) package: &'static str,
    /// What building it takes beyond Rust and a C compiler. If there is anything, the plugin is an
    /// optional dependency of [`FILES`].
    pub(crate) requirements: &'static [Requirement],
}

pub(crate) const PLUGINS: &[OwnPlugin] = &[
    OwnPlugin { package: "oxccl-shm", requirements: &[] },
    OwnPlugin { package: "oxccl-p2p", requirements: &[] },
    OwnPlugin { package: "oxccl-socket", requirements: &[] },
    OwnPlugin { package: "oxccl-ib", requirements: toolkits::HEADERS_AND_LIBCLANG },
    OwnPlugin { package: "oxccl-algorithms", requirements: &[] },
    OwnPlugin { package: "oxccl-cuda", requirements: &[toolkits::NVRTC] },
    OwnPlugin { package: "oxccl-rocm", requirements: &[toolkits::HIP] },
    OwnPlugin { package: "oxccl-nccl-net", requirements: &[] },
    OwnPlugin { package: "oxccl-nccl-tuner", requirements: &[] },
    OwnPlugin { package: "oxccl-nccl-profiler", requirements: &[] },
    OwnPlugin { package: "oxccl-dummy-net", requirements: &[] },
];

/// These would take over every job that found them, so they go in a directory of their own.
const EXTERNAL: &[&str] = &["oxccl-dummy-net"];

impl OwnPlugin {
    pub(crate) fn file_name(&self) -> String {
        format!("lib{}.so", self.package.replace('-', "_"))
    }

    /// Where it goes in the plugins' directory.
    pub(crate) fn subdirectory(&self) -> &'static str {
        if EXTERNAL.contains(&self.package) { "external/" } else { "" }
    }
}

/// The plugins that this machine cannot build, and what it lacks for each.
pub(crate) fn unbuildable(
    workspace: &Workspace,
) -> impl Iterator<Item = (&'static OwnPlugin, String)> {
    PLUGINS.iter().filter_map(|plugin| Some((plugin, missing(workspace, plugin.requirements)?)))
}

pub(crate) fn buildable(workspace: &Workspace) -> impl Iterator<Item = &'static OwnPlugin> {
    PLUGINS.iter().filter(|plugin| missing(workspace, plugin.requirements).is_none())
}

/// The flags that have cargo build the optional plugins whose needs are met.
pub(crate) fn features(workspace: &Workspace) -> impl Iterator<Item = String> {
    let optional = buildable(workspace).filter(|plugin| !plugin.requirements.is_empty());
    optional.map(|plugin| format!("--features={FILES}/{}", plugin.package))
}

/// What all the plugins need.
pub(crate) fn requirements() -> impl Iterator<Item = &'static Requirement> {
    PLUGINS.iter().flat_map(|plugin| plugin.requirements)
}
