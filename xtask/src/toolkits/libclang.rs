//! Finds or fetches a libclang that rdma-sys can use. Its bindgen fails with version 16 or newer.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    requirements::{Requirement, from_conda_forge, install_missing, install_once, is_complete},
    workspace::{Variables, Workspace, has_program},
};

/// The versions that work, best first.
const VERSIONS: [u32; 7] = [15, 14, 13, 12, 11, 10, 9];

/// What is fetched from conda-forge if the machine has none of those.
const PACKAGES: &[&str] = &["libclang13=15"];

pub(crate) const REQUIREMENT: Requirement = Requirement {
    name: "libclang 15 or older",
    is_met: |workspace| find(workspace).is_some(),
    install: Some(fetch),
    variables,
};

pub(super) const ADVICE: &str = "install libclang1-15 or libclang1-14 (Debian, Ubuntu) or \
    clang15-libs (Fedora), or name an old libclang's directory in LIBCLANG_PATH, or install micromamba \
    to have one fetched";

fn home(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("libclang")
}

/// Looks where the user says and where distributions put one, and then for one that was fetched.
fn find(workspace: &Workspace) -> Option<PathBuf> {
    let mut named = env::var_os("LIBCLANG_PATH").map(PathBuf::from);
    if let Some(file) = named.as_mut().filter(|path| path.is_file()) {
        file.pop();
    }
    let versioned = VERSIONS.into_iter().flat_map(|version| {
        [format!("/usr/lib/llvm-{version}/lib"), format!("/usr/lib64/llvm{version}/lib64")]
    });
    let usual = versioned.chain(["/usr/lib64".into()]).map(PathBuf::from);
    let fetched = || {
        is_complete(&home(workspace), PACKAGES).then(|| home(workspace).join("lib/libclang.so.13"))
    };
    named
        .into_iter()
        .chain(usual)
        .find_map(|directory| find_old_libclang_in(&directory))
        .or_else(fetched)
}

fn find_old_libclang_in(directory: &Path) -> Option<PathBuf> {
    let files = fs::read_dir(directory).ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    files.filter(|file| file.file_name().and_then(|name| name.to_str()).is_some_and(is_old)).max()
}

/// Judges a file by its name. A lone number after `.so.` is no guide: it has been 13 ever since
/// version 13.
fn is_old(name: &str) -> bool {
    let major = match name.split_once(".so") {
        Some(("libclang", rest)) => {
            rest.strip_prefix('.').and_then(|rest| Some(rest.split_once('.')?.0))
        }
        Some((stem, _)) => stem.strip_prefix("libclang-"),
        None => None,
    };
    major.and_then(|major| major.parse().ok()).is_some_and(|major| VERSIONS.contains(&major))
}

fn variables(workspace: &Workspace) -> Variables {
    let Some(library) = find(workspace) else { return Vec::new() };
    // A bare libclang comes without stddef.h, so it borrows the C compiler's.
    let asked = Command::new("cc").arg("-print-file-name=include").output();
    let headers = String::from_utf8_lossy(&asked.map(|output| output.stdout).unwrap_or_default())
        .into_owned();
    let own = env::var("BINDGEN_EXTRA_CLANG_ARGS").unwrap_or_default();
    let arguments = format!("{own} -idirafter '{}'", headers.trim());
    vec![("LIBCLANG_PATH", library.into()), ("BINDGEN_EXTRA_CLANG_ARGS", arguments.into())]
}

fn fetch(workspace: &Workspace) -> Result<()> {
    let home = home(workspace);
    if has_program("micromamba") {
        return install_once(&home, PACKAGES, || from_conda_forge(&home, PACKAGES));
    }
    install_missing(workspace, [&Requirement::debian("libclang1-15", REQUIREMENT.is_met)])
        .context(ADVICE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_shows_an_old_version_is_taken() {
        for name in ["libclang-14.so.1", "libclang.so.15.0.7", "libclang-9.so"] {
            assert!(is_old(name), "{name}");
        }
        let others = ["libclang.so", "libclang.so.13", "libclang-16.so.13", "libclang.so.19.1.7"];
        for name in others.into_iter().chain(["libclang-cpp.so.14", "libclang-14.a"]) {
            assert!(!is_old(name), "{name}");
        }
    }
}
