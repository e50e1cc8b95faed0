//! What a plugin or a suite requires beyond Rust and a C compiler, and how to install it.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::workspace::{Variables, Workspace, has_program, run};

/// Something that the machine must provide.
pub(crate) struct Requirement {
    /// The name that a user is told to install. Without `install`, this is a Debian package.
    pub(crate) name: &'static str,
    pub(crate) is_met: fn(&Workspace) -> bool,
    /// Installs the requirement under [`Workspace::tools`]. Runs after the Debian packages are
    /// installed.
    pub(crate) install: Option<fn(&Workspace) -> Result<()>>,
    /// The variables that tell a build or a test where the requirement is. Every cargo command gets
    /// all of them, so that no command invalidates another's build.
    pub(crate) variables: fn(&Workspace) -> Variables,
}

impl Requirement {
    pub(crate) const fn debian(package: &'static str, is_met: fn(&Workspace) -> bool) -> Self {
        Self { name: package, is_met, install: None, variables: |_| Vec::new() }
    }
}

const PYTHON_VENV: Requirement = Requirement::debian("python3-venv", |_| {
    succeeds(Command::new("python3").args(["-c", "import ensurepip"]))
});

/// The names of the requirements that are not met, if there are any.
pub(crate) fn missing(workspace: &Workspace, requirements: &[Requirement]) -> Option<String> {
    let unmet = requirements.iter().filter(|requirement| !(requirement.is_met)(workspace));
    let names: Vec<_> = unmet.map(|requirement| requirement.name).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

/// Installs the requirements that are not met.
pub(crate) fn install_missing<'a>(
    workspace: &Workspace,
    requirements: impl IntoIterator<Item = &'a Requirement>,
) -> Result<()> {
    let unmet: Vec<_> =
        requirements.into_iter().filter(|requirement| !(requirement.is_met)(workspace)).collect();
    let packages = unmet
        .iter()
        .filter(|requirement| requirement.install.is_none())
        .map(|requirement| requirement.name);
    from_debian(&packages.collect::<Vec<_>>())?;
    for requirement in unmet {
        if let Some(install) = requirement.install.filter(|_| !(requirement.is_met)(workspace)) {
            install(workspace).with_context(|| format!("cannot install {}", requirement.name))?;
        }
        ensure!(
            (requirement.is_met)(workspace),
            "{} is installed, but cannot be found",
            requirement.name
        );
    }
    Ok(())
}

fn from_debian(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let is_root = fs::metadata("/proc/self")?.uid() == 0;
    ensure!(
        is_root && has_program("apt-get"),
        "install these Debian packages, or their like, as root and try again: {}",
        packages.join(" ")
    );
    run(Command::new("apt-get").args(["update", "-qq"]))?;
    run(Command::new("apt-get")
        .args(["install", "-qq", "--yes", "--no-install-recommends"])
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive"))
}

/// A directory for Debian packages that are unpacked, and not installed.
pub(crate) struct Downloads<'a>(&'a Path);

impl<'a> Downloads<'a> {
    pub(crate) fn new(directory: &'a Path) -> Self {
        let downloads = Self(directory);
        // Ignore a failure: only root may refresh the package lists, and the existing lists may be
        // enough.
        let _ = downloads.apt("update").status();
        downloads
    }

    /// `apt-get` with these `words`, in the directory.
    pub(crate) fn apt(&self, words: &str) -> Command {
        let mut apt = Command::new("apt-get");
        apt.args(["-qq", "-o", "APT::Sandbox::User=root"])
            .args(words.split(' '))
            .current_dir(self.0);
        apt
    }

    /// Unpacks into `target` each package that is in the directory, and removes it.
    pub(crate) fn extract(&self, target: &Path) -> Result<()> {
        for entry in fs::read_dir(self.0)? {
            let file = entry?.path();
            if file.extension().is_some_and(|end| end == "deb") {
                run(Command::new("dpkg").arg("--extract").args([&file, target]))?;
                fs::remove_file(file)?;
            }
        }
        Ok(())
    }
}

/// The file that marks a directory as complete. It lists what was asked for, so that a directory
/// which an earlier commit filled with other versions is made again.
const MARKER_FILE: &str = ".installed";

/// Whether [`install_once`] has made the directory `prefix` with these `contents`.
pub(crate) fn is_complete(prefix: &Path, contents: &[&str]) -> bool {
    fs::read_to_string(prefix.join(MARKER_FILE)).is_ok_and(|stamp| stamp == contents.join("\n"))
}

/// Calls `install` to create the directory `prefix`, unless an earlier call for the same `contents`
/// completed.
pub(crate) fn install_once(
    prefix: &Path,
    contents: &[&str],
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if is_complete(prefix, contents) {
        return Ok(());
    }
    println!("Installing {}", prefix.display());
    if prefix.exists() {
        fs::remove_dir_all(prefix).with_context(|| format!("cannot clear {}", prefix.display()))?;
    }
    install()?;
    Ok(fs::write(prefix.join(MARKER_FILE), contents.join("\n"))?)
}

pub(crate) fn from_conda_forge(prefix: &Path, packages: &[&str]) -> Result<()> {
    run(Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
        .arg("--prefix")
        .arg(prefix)
        .args(packages))
}

/// Makes a Python virtual environment at `prefix`, with `packages` in it.
pub(crate) fn from_pypi(workspace: &Workspace, prefix: &Path, packages: &[&str]) -> Result<()> {
    install_missing(workspace, [&PYTHON_VENV])?;
    run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
    run(Command::new(prefix.join("bin/python")).args(["-m", "pip", "install", "-q"]).args(packages))
}

/// The interpreter of a virtual environment.
pub(crate) struct VirtualEnv(pub(crate) PathBuf);

impl VirtualEnv {
    /// The directory of its packages.
    pub(crate) fn site_packages(&self) -> Result<PathBuf> {
        let program = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";
        let output = Command::new(&self.0).args(["-c", program]).output()?;
        Ok(String::from_utf8(output.stdout)?.into())
    }
}

/// As [`from_pypi`], and moves an environment that is there already to the newest releases allowed.
pub(crate) fn newest_from_pypi(
    workspace: &Workspace,
    prefix: &Path,
    packages: &[&str],
) -> Result<VirtualEnv> {
    from_pypi(workspace, prefix, &[&["--upgrade"], packages].concat())?;
    Ok(VirtualEnv(prefix.join("bin/python")))
}

pub(crate) fn is_installed(debian_package: &str) -> bool {
    succeeds(Command::new("dpkg").args(["--status", debian_package]))
}

pub(crate) fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_installed_again_only_for_other_contents() {
        let home = tempfile::tempdir().unwrap();
        let prefix = home.path().join("tool");
        let install = |version: &str, file: &str| {
            install_once(&prefix, &[version], || Ok(fs::create_dir_all(prefix.join(file))?))
                .unwrap();
            ["a", "b", "c"].map(|name| prefix.join(name).exists())
        };
        assert_eq!(install("tool==1", "a"), [true, false, false]);
        assert_eq!(install("tool==1", "b"), [true, false, false]);
        assert_eq!(install("tool==2", "c"), [false, false, true]);
    }
}
