//! Builds the plugins as shared objects.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::files::put_copy;
use crate::needs::{Need, lacking};
use crate::workspace::{Workspace, run};
use crate::{gpu, rdma};

/// The package that has each plugin's shared object as an example.
const FILES: &str = "oxccl-plugin-files";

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
    Plugin { package: "oxccl-ib", needs: rdma::HEADERS_AND_LIBCLANG },
    Plugin { package: "oxccl-algorithms", needs: &[] },
    Plugin { package: "oxccl-cuda", needs: &[gpu::NVRTC] },
    Plugin { package: "oxccl-rocm", needs: &[gpu::HIP] },
    Plugin { package: "oxccl-nccl-net", needs: &[] },
    Plugin { package: "oxccl-dummy-net", needs: &[] },
];

/// These would take over every job that found them, so they go in a folder of their own.
const EXTERNAL: &[&str] = &["oxccl-dummy-net"];

impl Plugin {
    fn file_name(&self) -> String {
        format!("lib{}.so", self.package.replace('-', "_"))
    }

    /// Where it goes in the plugins' folder.
    fn subfolder(&self) -> &'static str {
        if EXTERNAL.contains(&self.package) { "external/" } else { "" }
    }
}

/// The plugins that this machine cannot build, and what it lacks for each.
pub(crate) fn unbuildable(
    workspace: &Workspace,
) -> impl Iterator<Item = (&'static Plugin, String)> {
    PLUGINS.iter().filter_map(|plugin| Some((plugin, lacking(workspace, plugin.needs)?)))
}

fn buildable(workspace: &Workspace) -> impl Iterator<Item = &'static Plugin> {
    PLUGINS.iter().filter(|plugin| lacking(workspace, plugin.needs).is_none())
}

/// The flags that have cargo build the optional plugins whose needs are met.
pub(crate) fn features(workspace: &Workspace) -> impl Iterator<Item = String> {
    let optional = buildable(workspace).filter(|plugin| !plugin.needs.is_empty());
    optional.map(|plugin| format!("--features={FILES}/{}", plugin.package))
}

/// The files that [`build`] leaves in the plugins' folder for any job to find.
pub(crate) fn shipped(workspace: &Workspace) -> impl Iterator<Item = String> {
    buildable(workspace).filter(|plugin| plugin.subfolder().is_empty()).map(Plugin::file_name)
}

/// Builds every plugin whose needs are met, optimised, and prints what became of each.
pub(crate) fn build(workspace: &Workspace) -> Result<()> {
    let mut cargo = workspace.cargo(&["build", "--release", "--package", FILES, "--examples"]);
    build_into(workspace, cargo.args(features(workspace)), "release", &workspace.plugins())?;
    println!("Plugins in {}:", workspace.plugins().display());
    for plugin in PLUGINS {
        let outcome = match lacking(workspace, plugin.needs) {
            Some(lacks) => format!("not built: lacks {lacks} (see `cargo xtask setup`)"),
            None => plugin.subfolder().to_owned() + &plugin.file_name(),
        };
        println!("  {:<18}{outcome}", plugin.package);
    }
    Ok(())
}

/// Fills [`Workspace::test_plugins`], in the profile and with the features of the tests.
pub(crate) fn build_for_tests(workspace: &Workspace) -> Result<()> {
    // A file of a plugin that is gone must not serve a test.
    let folder = workspace.test_plugins();
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    build_into(workspace, workspace.cargo_on_all("build").arg("--examples"), "debug", &folder)
}

/// Runs `cargo`, which builds the plugins in its folder for `profile`, and copies them to `folder`.
fn build_into(
    workspace: &Workspace,
    cargo: &mut Command,
    profile: &str,
    folder: &Path,
) -> Result<()> {
    // These are links, which cargo makes again for each target that still exists.
    let built = workspace.target.join(profile).join("examples");
    let links = PLUGINS.iter().map(|plugin| built.join(plugin.file_name()));
    links.filter(|link| link.exists()).try_for_each(fs::remove_file)?;
    run(cargo)?;
    buildable(workspace).try_for_each(|plugin| {
        let name = plugin.file_name();
        put_copy(&built.join(&name), &folder.join(plugin.subfolder()).join(&name), 0o755)
    })
}
