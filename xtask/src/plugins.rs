//! Builds the plugins as shared objects.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use crate::{
    files::put_copy,
    needs::lacking,
    plugin_list::{FILES, PLUGINS, Plugin, buildable, features},
    workspace::{Workspace, run},
};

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
