//! Installs the command, the C libraries, the MPI interposer and the plugins in a tree that can be
//! moved.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::c_libraries::{self, C_LIBRARIES, CLibrary};
use crate::files::{copy_atomically, write_atomically};
use crate::plugins;
use crate::workspace::Workspace;

/// Its version is that of the NCCL whose interface the library has, which is what builds ask about.
const PKG_CONFIG: &str = "\
prefix=${pcfiledir}/../..
libdir=${prefix}/lib
includedir=${prefix}/include

Name: nccl
Description: NCCL's C API, from oxccl
Version: 2.32.7
Libs: -L${libdir} -lnccl
Cflags: -I${includedir}
";

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/oxccl"),
    ("zsh", "share/zsh/site-functions/_oxccl"),
    ("fish", "share/fish/vendor_completions.d/oxccl.fish"),
];

pub(crate) fn install(workspace: &Workspace, prefix: &Path) -> Result<()> {
    let directory = prefix.join("lib/oxccl");
    fs::create_dir_all(&directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    plugins::build(workspace)?;
    workspace.build_releases()?;

    let copy =
        |source: &Path, name: &str, mode: u32| copy_atomically(source, &prefix.join(name), mode);
    let built = workspace.target.join("release");
    copy(&built.join("oxccl"), "bin/oxccl", 0o755)?;
    copy(&built.join("liboxccl_mpi.so"), "lib/liboxccl_mpi.so", 0o755)?;
    c_libraries::install(workspace, &built, prefix)?;
    for name in plugins::shipped(workspace) {
        copy(&workspace.plugins().join(&name), &format!("lib/oxccl/{name}"), 0o755)?;
    }
    for CLibrary { file, soname, .. } in C_LIBRARIES {
        let link = tempfile::Builder::new().make_in(&directory, |path| symlink(soname, path))?;
        link.persist(prefix.join("lib").join(file))
            .with_context(|| format!("cannot link lib/{file}"))?;
    }
    write_atomically(&prefix.join("lib/pkgconfig/nccl.pc"), PKG_CONFIG.as_bytes(), 0o644)?;
    for (shell, name) in COMPLETIONS {
        let script = Command::new(built.join("oxccl")).args(["completions", shell]).output()?;
        ensure!(script.status.success(), "`oxccl completions {shell}` failed");
        write_atomically(&prefix.join(name), &script.stdout, 0o644)?;
    }
    println!("Installed in {}", prefix.display());
    Ok(())
}
