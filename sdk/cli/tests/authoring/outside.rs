//! Builds plugins outside the workspace, and runs them.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::common::{expect_status, oxccl};

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// The command `oxccl plugin new WORDS --dir DIRECTORY`.
pub(crate) fn new_plugin(words: &str, directory: &Path) -> Command {
    let mut command = oxccl(&format!("plugin new {words} --dir"));
    command.arg(directory);
    command
}

/// A new crate from a template, which builds on the checkout's SDK and its versions of other crates.
pub(crate) fn from_template(kind: &str, name: &str) -> TempDir {
    let directory = TempDir::new().unwrap();
    expect_status(&mut new_plugin(&format!("{kind} {name}"), directory.path()), 0);
    let manifest = directory.path().join("Cargo.toml");
    let text = fs::read_to_string(&manifest).unwrap();
    assert!(!text.contains("path"), "{text}");
    let sdk = root().join("sdk/plugin");
    fs::write(manifest, format!("{text}[patch.crates-io]\noxccl-sdk.path = {sdk:?}\n")).unwrap();
    fs::copy(root().join("Cargo.lock"), directory.path().join("Cargo.lock")).unwrap();
    directory
}

/// Where all these builds go, so that what they have in common is built once.
pub(crate) fn target() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside")
}

/// The command `cargo WORDS` in `directory`.
pub(crate) fn cargo(words: &str, directory: &Path) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(words.split(' ')).arg("--offline").current_dir(directory);
    cargo.env("CARGO_TARGET_DIR", target()).env("CARGO_INCREMENTAL", "0");
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo
}

/// A built plugin, alone in a directory.
pub(crate) struct BuiltPlugin {
    pub(crate) directory: TempDir,
    pub(crate) file: PathBuf,
}

impl BuiltPlugin {
    /// Runs a `cargo build` that makes the plugin `name`.
    pub(crate) fn by(cargo: &mut Command, name: &str) -> Self {
        let (_, log) = expect_status(cargo, 0);
        assert!(!log.contains("warning"), "{log}");
        let directory = TempDir::new().unwrap();
        let name = format!("liboxccl_{name}.so");
        let file = directory.path().join(&name);
        fs::copy(target().join("debug").join(name), &file).unwrap();
        Self { directory, file }
    }

    /// Asserts that it passes `oxccl plugin check`, of which `rule` is a part.
    pub(crate) fn assert_passes(&self, rule: &str) {
        let mut check = oxccl("plugin check --largest 4M --patience 60");
        let (report, _) = expect_status(check.arg(&self.file), 0);
        assert!(report.lines().all(|line| line.starts_with("ok ")), "{report}");
        assert!(report.contains(rule), "{report}");
    }

    /// Runs a checked all-reduce among four ranks with these settings, and returns what it logs.
    pub(crate) fn run_all_reduce(&self, settings: &[(&str, &str)]) -> String {
        let mut perf = oxccl("perf all_reduce --np 4 -b 8 -e 1M -f 32 -n 2 -w 1");
        perf.env("OXCCL_PLUGIN_PATH", self.directory.path()).envs(settings.iter().copied());
        let (out, err) = expect_status(perf.env("NCCL_DEBUG", "INFO"), 0);
        assert!(
            out.contains("Out of bounds values : 0 OK") && !err.contains("warning"),
            "{out}{err}"
        );
        out + &err
    }

    /// Asserts that it is the network `name`, and carries every link of an all-reduce.
    pub(crate) fn assert_carries(&self, name: &str) {
        let log = self.run_all_reduce(&[("NCCL_SHM_DISABLE", "1"), ("NCCL_P2P_DISABLE", "1")]);
        let links = Vec::from_iter(log.lines().filter(|line| line.contains(" via ")));
        let is_served = |line: &&str| line.ends_with(&format!("via NET/{name}"));
        assert!(links.len() >= 6 && links.iter().all(is_served), "{log}");
    }
}
