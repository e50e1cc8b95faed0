//! Cargo commands that build what this machine can, and share one build.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    c_libraries::C_LIBRARIES,
    plugin_list,
    workspace::{Workspace, run},
};

impl Workspace {
    /// A cargo command for this workspace.
    pub(crate) fn cargo(&self, args: &[&str]) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        cargo.args(args).current_dir(&self.root).env("CARGO_TARGET_DIR", &self.target);
        cargo.envs(
            plugin_list::requirements().flat_map(|requirement| (requirement.variables)(self)),
        );
        cargo
    }

    /// A cargo command for every package that this machine can build. Pick targets by name, and not
    /// by package: each set of packages gives the dependencies other features, and so builds
    /// everything again.
    pub(crate) fn cargo_on_all(&self, verb: &str) -> Command {
        let mut cargo = self.cargo(&[verb, "--workspace"]);
        cargo.args(
            plugin_list::unbuildable(self).flat_map(|(plugin, _)| ["--exclude", plugin.package]),
        );
        cargo.args(plugin_list::features(self));
        cargo
    }

    /// Builds what suites use and no test program links: the command, the Python module, the
    /// MPI interposer and the mock drivers.
    pub(crate) fn build_test_libraries(&self) -> Result<()> {
        // Asking for the examples gives the dependencies the features that they have in tests.
        run(self.cargo_on_all("build").args(["--lib", "--bins", "--examples"]))
    }

    /// Builds the command, the C libraries, the MPI interposer and the comparison.
    pub(crate) fn build_releases(&self) -> Result<()> {
        let packages = ["oxccl-cli", "oxccl-compare", "oxccl-features", "oxccl-mpi"]
            .map(|name| ["--package", name]);
        run(self.cargo(&["build", "--release"]).args(packages.as_flattened()))?;
        C_LIBRARIES.iter().try_for_each(|library| run(library.build(self).arg("--release")))
    }

    /// `cargo test`, with [`Self::test_variables`].
    pub(crate) fn cargo_test(&self, args: &[&str]) -> Command {
        let mut cargo = self.cargo_on_all("test");
        cargo.args(args).envs(self.test_variables());
        cargo
    }

    /// Builds the mock drivers, and returns their directory.
    pub(crate) fn build_mock_drivers(&self) -> Result<PathBuf> {
        self.build_test_libraries()?;
        let directory = self.target.join("mock-drivers");
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(&directory)?;
        // Each is a copy, so that it has its own state. The links hide those of a real driver.
        for (name, link) in
            [("libcuda.so.1", "libcuda.so"), ("libamdhip64.so.6", "libamdhip64.so.7")]
        {
            fs::copy(self.target.join("debug/liboxccl_mock_driver.so"), directory.join(name))?;
            std::os::unix::fs::symlink(name, directory.join(link))?;
        }
        Ok(directory)
    }
}
