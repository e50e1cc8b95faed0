//! Builds the plugins as shared objects.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use crate::{
    files::copy_atomically,
    plugin_list::{FILES, OwnPlugin, PLUGINS, buildable, features},
    requirements::missing,
    workspace::{Workspace, run},
};

/// The files that [`build`] leaves in the plugins' directory for any job to find.
pub(crate) fn shipped(workspace: &Workspace) -> impl Iterator<Item = String> {
    buildable(workspace).filter(|plugin| plugin.subdirectory().is_empty()).map(OwnPlugin::file_name)
}

/// Builds every plugin whose needs are met, optimised, and prints what became of each.
pub(crate) fn build(workspace: &Workspace) -> Result<()> {
    let mut cargo = workspace.cargo(&["build", "--release", "--package", FILES, "--examples"]);
    build_into(workspace, cargo.args(features(workspace)), "release", &workspace.plugins())?;
    println!("Plugins in {}:", workspace.plugins().display());
    for plugin in PLUGINS {
        let outcome = match missing(workspace, plugin.requirements) {
            Some(missing) => format!("not built: lacks {missing} (see `cargo xtask setup`)"),
            None => plugin.subdirectory().to_owned() + &plugin.file_name(),
        };
        println!("  {:<18}{outcome}", plugin.package);
    }
    Ok(())
}

/// Fills [`Workspace::test_plugins`], in the profile and with the features of the tests.
pub(crate) fn build_for_tests(workspace: &Workspace) -> Result<()> {
    // Remove old files, so that no test loads a plugin that no longer exists.
    let directory = workspace.test_plugins();
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    build_into(workspace, workspace.cargo_on_all("build").arg("--examples"), "debug", &directory)
}

/// Runs `cargo`, which builds the plugins in its directory for `profile`, and copies them to
/// `directory`.
fn build_into(
    workspace: &Workspace,
    cargo: &mut Command,
    profile: &str,
    directory: &Path,
) -> Result<()> {
    // These are links, which cargo makes again for each target that still exists.
    let built = workspace.target.join(profile).join("examples");
    let links = PLUGINS.iter().map(|plugin| built.join(plugin.file_name()));
    links.filter(|link| link.exists()).try_for_each(fs::remove_file)?;
    run(cargo)?;
    buildable(workspace).try_for_each(|plugin| {
        let name = plugin.file_name();
        copy_atomically(
            &built.join(&name),
            &directory.join(plugin.subdirectory()).join(&name),
            0o755,
        )
    })
}
