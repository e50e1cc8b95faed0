//! Builds the plugins as shared objects.

use anyhow::Result;

use crate::files::put_copy;
use crate::needs::{Need, lacking};
use crate::workspace::{Workspace, run};
use crate::{gpu, rdma};

/// A crate whose `export` feature exports a plugin's entry symbol.
pub(crate) struct Plugin {
    pub(crate) package: &'static str,
    /// What building it takes beyond Rust and a C compiler.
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

    fn build(&self, workspace: &Workspace) -> Result<()> {
        run(workspace.cargo(&["rustc", "--package", self.package, "--lib", "--release"]).args([
            "--features",
            "export",
            "--crate-type",
            "cdylib",
        ]))?;
        let (name, folder) = (self.file_name(), workspace.plugins().join(self.subfolder()));
        put_copy(&workspace.target.join("release").join(&name), &folder.join(&name), 0o755)
    }
}

/// The plugins that this machine cannot build, and what it lacks for each.
pub(crate) fn unbuildable(
    workspace: &Workspace,
) -> impl Iterator<Item = (&'static Plugin, String)> {
    PLUGINS.iter().filter_map(|plugin| Some((plugin, lacking(workspace, plugin.needs)?)))
}

/// The files that [`build`] leaves in the plugins' folder for any job to find.
pub(crate) fn shipped(workspace: &Workspace) -> impl Iterator<Item = String> {
    let is_built = |plugin: &&Plugin| lacking(workspace, plugin.needs).is_none();
    PLUGINS.iter().filter(is_built).filter(|p| p.subfolder().is_empty()).map(Plugin::file_name)
}

/// Builds every plugin whose needs are met, and prints what became of each.
pub(crate) fn build(workspace: &Workspace) -> Result<()> {
    let mut table = format!("Plugins in {}:\n", workspace.plugins().display());
    for plugin in PLUGINS {
        let outcome = match lacking(workspace, plugin.needs) {
            Some(lacks) => format!("not built: lacks {lacks} (see `cargo xtask setup`)"),
            None => plugin
                .build(workspace)
                .map(|()| plugin.subfolder().to_owned() + &plugin.file_name())?,
        };
        table += &format!("  {:<18}{outcome}\n", plugin.package);
    }
    print!("{table}");
    Ok(())
}
