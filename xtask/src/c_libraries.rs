//! The libraries with NCCL's and RCCL's C API, which `dist` and the wheel both ship.

use std::{path::Path, process::Command};

use anyhow::Result;

use crate::{files::copy_atomically, workspace::Workspace};

pub(crate) struct CLibrary {
    package: &'static str,
    /// The name that cargo gives it, and that a linker looks for.
    pub(crate) file: &'static str,
    pub(crate) soname: &'static str,
    header: &'static str,
}

pub(crate) const C_LIBRARIES: [CLibrary; 2] = [
    CLibrary { package: "oxccl-c", file: "libnccl.so", soname: "libnccl.so.2", header: "nccl.h" },
    CLibrary {
        package: "oxccl-rccl",
        file: "librccl.so",
        soname: "librccl.so.1",
        header: "rccl/rccl.h",
    },
];

impl CLibrary {
    /// Builds only the shared object. Beside an rlib, it would get no link-time optimisation.
    pub(crate) fn build(&self, workspace: &Workspace) -> Command {
        workspace.cargo(&["rustc", "--package", self.package, "--crate-type=cdylib"])
    }
}

/// Copies the libraries in cargo's directory `built`, and their headers, to `lib` and `include` in
/// `prefix`.
pub(crate) fn install(workspace: &Workspace, built: &Path, prefix: &Path) -> Result<()> {
    for CLibrary { file, soname, header, .. } in C_LIBRARIES {
        copy_atomically(&built.join(file), &prefix.join("lib").join(soname), 0o755)?;
        let source = workspace.root.join("sdk/c/include").join(header);
        copy_atomically(&source, &prefix.join("include").join(header), 0o644)?;
    }
    Ok(())
}
