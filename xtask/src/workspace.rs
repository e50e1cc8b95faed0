//! Where things are, and how commands are run.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::needs::Variables;
use crate::{plugins, setup};

/// The checkout and its build folder, as absolute paths.
pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    pub(crate) target: PathBuf,
}

impl Workspace {
    pub(crate) fn find() -> Result<Self> {
        let own = env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        let root = Path::new(&own).parent().context("xtask is not inside a workspace")?.to_owned();
        let target = match env::var_os("CARGO_TARGET_DIR") {
            Some(target) => path::absolute(target)?,
            None => root.join("target"),
        };
        Ok(Self { root, target })
    }

    /// The optimised plugins, for users.
    pub(crate) fn plugins(&self) -> PathBuf {
        self.target.join("plugins")
    }

    /// The plugins that are built with the tests.
    pub(crate) fn test_plugins(&self) -> PathBuf {
        self.target.join("debug/plugins")
    }

    pub(crate) fn peers(&self) -> PathBuf {
        self.target.join("peers")
    }

    /// Where compilers, headers and the like are installed, a folder each.
    pub(crate) fn tools(&self) -> PathBuf {
        self.target.join("tools")
    }

    /// A cargo command for this workspace.
    pub(crate) fn cargo(&self, args: &[&str]) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        cargo.args(args).current_dir(&self.root).env("CARGO_TARGET_DIR", &self.target);
        cargo.envs(setup::needs().flat_map(|need| (need.variables)(self)));
        cargo
    }

    /// A cargo command for every package that this machine can build. Pick targets by name, and not
    /// by package: each set of packages gives the dependencies other features, and so builds
    /// everything again.
    pub(crate) fn cargo_on_all(&self, verb: &str) -> Command {
        let mut cargo = self.cargo(&[verb, "--workspace"]);
        cargo
            .args(plugins::unbuildable(self).flat_map(|(plugin, _)| ["--exclude", plugin.package]));
        cargo.args(plugins::features(self));
        cargo
    }

    /// Builds what suites use and no test program links: the command, the Python module and the
    /// stand-in drivers.
    pub(crate) fn build_test_libraries(&self) -> Result<()> {
        // Asking for the examples gives the dependencies the features that they have in tests.
        run(self.cargo_on_all("build").args(["--lib", "--bins", "--examples"]))
    }

    /// Builds the command, the C library and the comparison.
    pub(crate) fn build_releases(&self) -> Result<()> {
        let packages =
            ["oxccl-cli", "oxccl-compare", "oxccl-features"].map(|name| ["--package", name]);
        run(self.cargo(&["build", "--release"]).args(packages.as_flattened()))?;
        // Beside an rlib, it would get no link-time optimisation.
        run(&mut self.cargo(&["rustc", "--release", "--package", "oxccl-c", "--crate-type=cdylib"]))
    }

    /// What gives a test the built plugins, and none of the user's settings files.
    pub(crate) fn test_variables(&self) -> Variables {
        vec![("OXCCL_TEST_PLUGINS", self.test_plugins().into()), ("OXCCL_CONF_FILE", "none".into())]
    }

    /// `cargo test`, with [`Self::test_variables`].
    pub(crate) fn cargo_test(&self, args: &[&str]) -> Command {
        let mut cargo = self.cargo_on_all("test");
        cargo.args(args).envs(self.test_variables());
        cargo
    }
}

/// Runs `command` to its end; any status but 0 is an error.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let status = command.status().with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}

/// Finds a program on `PATH`, or in the administrator's folders that a user's `PATH` leaves out.
pub(crate) fn has_program(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.any(|folder| folder.join(name).is_file())
}
