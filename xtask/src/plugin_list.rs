//! oxccl's own plugins, and which of them this machine can build.

use crate::{
    needs::{Need, lacking},
    toolkits,
    workspace::Workspace,
};

/// The package that has each plugin's shared object as an example.
pub(crate) const FILES: &str = "oxccl-plugin-files";

/// One of oxccl's own plugins.
pub(crate) struct Plugin {
    pub(crate) package: &'static str,
    /// What building it takes beyond Rust and a C compiler. If there is anything, the plugin is an
    /// optional dependency of [`FILES`].
    pub(crate) needs: &'static [Need],
}

pub(crate) const PLUGINS: &[Plugin] = &[
    Plugin { package: "oxccl-shm", needs: &[] },
    Plugin { package: "oxccl-p2p", needs: &[] },
    Plugin { package: "oxccl-socket", needs: &[] },
    Plugin { package: "oxccl-ib", needs: toolkits::HEADERS_AND_LIBCLANG },
    Plugin { package: "oxccl-algorithms", needs: &[] },
    Plugin { package: "oxccl-cuda", needs: &[toolkits::NVRTC] },
    Plugin { package: "oxccl-rocm", needs: &[toolkits::HIP] },
    Plugin { package: "oxccl-nccl-net", needs: &[] },
    Plugin { package: "oxccl-dummy-net", needs: &[] },
];

/// These would take over every job that found them, so they go in a folder of their own.
const EXTERNAL: &[&str] = &["oxccl-dummy-net"];

impl Plugin {
    pub(crate) fn file_name(&self) -> String {
        format!("lib{}.so", self.package.replace('-', "_"))
    }

    /// Where it goes in the plugins' folder.
    pub(crate) fn subfolder(&self) -> &'static str {
        if EXTERNAL.contains(&self.package) { "external/" } else { "" }
    }
}

/// The plugins that this machine cannot build, and what it lacks for each.
pub(crate) fn unbuildable(
    workspace: &Workspace,
) -> impl Iterator<Item = (&'static Plugin, String)> {
    PLUGINS.iter().filter_map(|plugin| Some((plugin, lacking(workspace, plugin.needs)?)))
}

pub(crate) fn buildable(workspace: &Workspace) -> impl Iterator<Item = &'static Plugin> {
    PLUGINS.iter().filter(|plugin| lacking(workspace, plugin.needs).is_none())
}

/// The flags that have cargo build the optional plugins whose needs are met.
pub(crate) fn features(workspace: &Workspace) -> impl Iterator<Item = String> {
    let optional = buildable(workspace).filter(|plugin| !plugin.needs.is_empty());
    optional.map(|plugin| format!("--features={FILES}/{}", plugin.package))
}

/// What all the plugins need.
pub(crate) fn needs() -> impl Iterator<Item = &'static Need> {
    PLUGINS.iter().flat_map(|plugin| plugin.needs)
}
