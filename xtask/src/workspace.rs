//! Where things are, and how commands are run.

use std::{
    env,
    ffi::OsString,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

/// Environment variables and their values.
pub(crate) type Variables = Vec<(&'static str, OsString)>;

/// The checkout and its build directory, as absolute paths.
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

    /// Where compilers, headers and the like are installed, a directory each.
    pub(crate) fn tools(&self) -> PathBuf {
        self.target.join("tools")
    }

    /// What gives a test the built plugins, and none of the user's settings files.
    pub(crate) fn test_variables(&self) -> Variables {
        vec![("OXCCL_TEST_PLUGINS", self.test_plugins().into()), ("OXCCL_CONF_FILE", "none".into())]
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

/// Finds a program on `PATH`, or in the administrator's directories that a user's `PATH` leaves
/// out.
pub(crate) fn has_program(name: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut directories = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    directories.any(|directory| directory.join(name).is_file())
}
