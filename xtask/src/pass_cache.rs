//! Remembers which suites have passed on this machine, and with which inputs.
//!
//! A pass is an empty file in the user's cache, named after the suite and a hash of its inputs.
//! So every checkout on the machine sees the same passes.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::files::write_atomically;

/// The passes of one checkout's suites.
pub(crate) struct PassCache {
    checkout: PathBuf,
    directory: PathBuf,
}

impl PassCache {
    pub(crate) fn of(checkout: &Path) -> Result<Self> {
        let cache =
            env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
        let directory = cache.context("set HOME or XDG_CACHE_HOME")?.join("oxccl/passes");
        Ok(Self { checkout: checkout.into(), directory })
    }

    /// Whether `suite` has passed with the files that the git pathspecs `inputs` match as they are
    /// now.
    pub(crate) fn has(&self, suite: &str, inputs: &[&str]) -> Result<bool> {
        Ok(self.file(suite, inputs)?.exists())
    }

    /// Runs `suite`, and records whether it passed.
    pub(crate) fn record(
        &self,
        suite: &str,
        inputs: &[&str],
        run: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // Code outside the inputs can break a suite too. An earlier pass must not hide that
        // failure.
        let file = self.file(suite, inputs)?;
        if file.exists() {
            fs::remove_file(&file)?;
        }
        run()?;
        // If an input was edited meanwhile, nobody knows which of its versions passed.
        if self.file(suite, inputs)? == file {
            write_atomically(&file, b"", 0o644)?;
        }
        Ok(())
    }

    /// Hashes the inputs, the compiler's version, and the variables that choose which tests run.
    fn file(&self, suite: &str, inputs: &[&str]) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        // git lists the files that are not ignored. With an empty repository of its own, it lists
        // the same ones whether they are committed or not, and the checkout need not be a clone.
        let repository = tempfile::tempdir()?;
        self.output(Command::new("git").args(["init", "--bare"]).arg(repository.path()))?;
        let mut list = Command::new("git");
        list.env("GIT_DIR", repository.path()).env("GIT_WORK_TREE", &self.checkout);
        // An input that has moved is an error, or the suite would never run again.
        list.args("ls-files -z --others --exclude-standard --error-unmatch --".split(' '));
        let listed = self.output(list.args(inputs))?;
        for name in listed.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            let path = self.checkout.join(OsStr::from_bytes(name));
            let contents = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
            // Each addition to the ABI raises its crate's version, which changes no dependency. A
            // new version of an outside crate still shows, by its checksum in the lock file.
            let is_manifest = path.ends_with("Cargo.toml") || path.ends_with("Cargo.lock");
            let is_version = |line: &&[u8]| is_manifest && line.starts_with(b"version = ");
            let lines = contents.split(|&byte| byte == b'\n').filter(|line| !is_version(line));
            (name, Vec::from_iter(lines)).hash(&mut hasher);
        }
        self.output(Command::new("rustc").arg("--version"))?.hash(&mut hasher);
        let is_choice = |name: &OsStr| name.as_bytes().starts_with(b"OXCCL_TEST_");
        env::vars_os().filter(|(name, _)| is_choice(name)).for_each(|pair| pair.hash(&mut hasher));
        Ok(self.directory.join(format!("{suite}-{:016x}", hasher.finish())))
    }

    fn output(&self, command: &mut Command) -> Result<Vec<u8>> {
        let output = command.current_dir(&self.checkout).output();
        let output = output.with_context(|| format!("cannot run {command:?}"))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{command:?} failed: {}", stderr.trim());
        Ok(output.stdout)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;
    use tempfile::TempDir;

    use super::*;

    const INPUTS: &[&str] = &["in"];

    /// A checkout with the input `in/a`, in which the suite "one" has passed.
    fn passed() -> (TempDir, PassCache) {
        let home = TempDir::new().unwrap();
        let passes = PassCache {
            checkout: home.path().join("checkout"),
            directory: home.path().join("passes"),
        };
        write(&passes, "in/a", "first");
        write(&passes, ".gitignore", "*.pyc");
        assert!(!passes.has("one", INPUTS).unwrap());
        passes.record("one", INPUTS, || Ok(())).unwrap();
        (home, passes)
    }

    fn write(passes: &PassCache, name: &str, text: &str) {
        write_atomically(&passes.checkout.join(name), text.as_bytes(), 0o644).unwrap();
    }

    #[test]
    fn a_pass_stands_for_its_own_suite_until_an_input_changes() {
        let (_home, passes) = passed();
        let stands = || passes.has("one", INPUTS).unwrap();
        assert!(stands() && !passes.has("other", INPUTS).unwrap());
        write(&passes, "out", "no input");
        write(&passes, "in/a.pyc", "ignored");
        assert!(stands());

        write(&passes, "in/a", "second");
        assert!(!stands());
        write(&passes, "in/a", "first");
        assert!(stands());
        write(&passes, "in/new", "");
        assert!(!stands());
        fs::rename(passes.checkout.join("in/a"), passes.checkout.join("in/new")).unwrap();
        assert!(!stands());
    }

    #[test]
    fn a_new_version_of_a_crate_counts_only_if_it_is_from_outside() {
        let (_home, passes) = passed();
        let lock = |version: &str, checksum: &str| {
            let text = format!("version = \"{version}\"\nchecksum = \"{checksum}\"\n");
            write(&passes, "in/Cargo.lock", &text);
            passes.has("one", INPUTS).unwrap()
        };
        assert!(!lock("1.0.0", "a"));
        passes.record("one", INPUTS, || Ok(())).unwrap();
        assert!(lock("1.1.0", "a"));
        assert!(!lock("1.1.0", "b"));
    }

    #[test]
    fn a_failure_takes_an_earlier_pass_away() {
        let (_home, passes) = passed();
        passes.record("one", INPUTS, || bail!("broken")).unwrap_err();
        assert!(!passes.has("one", INPUTS).unwrap());
    }

    #[test]
    fn a_run_during_an_edit_vouches_for_neither_version() {
        let (_home, passes) = passed();
        passes
            .record("one", INPUTS, || {
                write(&passes, "in/a", "second");
                Ok(())
            })
            .unwrap();
        assert!(!passes.has("one", INPUTS).unwrap());
        write(&passes, "in/a", "first");
        assert!(!passes.has("one", INPUTS).unwrap());
    }

    #[test]
    fn an_input_that_has_moved_is_an_error() {
        let (_home, passes) = passed();
        let error = passes.has("one", &["in", "moved"]).unwrap_err();
        assert!(error.to_string().contains("'moved'"), "{error}");
    }
}
