//! The vendors' compilers and headers. A toolkit that the machine has comes first.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use crate::{
    requirements::{
        Downloads, Requirement, from_conda_forge, from_pypi, install_once, is_complete,
    },
    workspace::{Variables, Workspace, has_program, run},
};

pub(crate) const NVRTC: Requirement = Requirement {
    name: "NVRTC",
    is_met: |workspace| CUDA.find(workspace).is_some(),
    install: Some(|workspace| {
        install_once(&CUDA.prefix(workspace), &[CUDA.package], || install_nvrtc(workspace))
    }),
    variables: |workspace| CUDA.variables(workspace),
};

pub(crate) const HIP: Requirement = Requirement {
    name: "HIP",
    is_met: |workspace| ROCM.find(workspace).is_some(),
    install: Some(|workspace| {
        install_once(&ROCM.prefix(workspace), &[ROCM.package], || install_hip(workspace))
    }),
    variables: |workspace| ROCM.variables(workspace),
};

struct GpuToolkit {
    /// What tells the build scripts where it is.
    variable: &'static str,
    /// Where the vendor installs it, and a file that shows that it has all that is needed.
    usual: (&'static str, &'static str),
    /// What is installed otherwise, and where the toolkit is in that package's directory.
    package: &'static str,
    subdirectory: &'static str,
}

const CUDA: GpuToolkit = GpuToolkit {
    variable: "CUDA_PATH",
    usual: ("/usr/local/cuda", "lib64/libnvrtc.so"),
    subdirectory: "wheel/nvidia/cuda_nvrtc",
    // The first of CUDA 12, because a driver takes no PTX from a compiler newer than itself.
    package: "nvidia-cuda-nvrtc-cu12==12.0.140",
};

const ROCM: GpuToolkit = GpuToolkit {
    variable: "HIP_PATH",
    usual: ("/opt/rocm", "include/hip/hip_runtime_api.h"),
    subdirectory: ".",
    package: "hip-runtime-amd=6.3.3",
};

impl GpuToolkit {
    /// The name has the version, so that cargo compiles the kernels again for another.
    fn prefix(&self, workspace: &Workspace) -> PathBuf {
        workspace.tools().join(self.package.replace('=', "-"))
    }

    fn find(&self, workspace: &Workspace) -> Option<PathBuf> {
        let usual = Path::new(self.usual.0);
        let prefix = self.prefix(workspace);
        (env::var_os(self.variable).map(PathBuf::from))
            .or_else(|| usual.join(self.usual.1).exists().then(|| usual.into()))
            .or_else(|| {
                is_complete(&prefix, &[self.package]).then(|| prefix.join(self.subdirectory))
            })
    }

    fn variables(&self, workspace: &Workspace) -> Variables {
        Vec::from_iter(self.find(workspace).map(|directory| (self.variable, directory.into())))
    }
}

fn install_nvrtc(workspace: &Workspace) -> Result<()> {
    let prefix = CUDA.prefix(workspace);
    let target = format!("--target={}", prefix.join("wheel").display());
    from_pypi(workspace, &prefix, &[&target, "--no-deps", CUDA.package])
}

/// conda-forge has the libraries but not the headers, which hip-sys looks for and does not read.
/// Debian's are unpacked, because to install them would replace the machine's C library.
fn install_hip(workspace: &Workspace) -> Result<()> {
    ensure!(has_program("micromamba"), "install ROCm 6 or later, or micromamba to fetch it");
    let prefix = ROCM.prefix(workspace);
    from_conda_forge(&prefix, &[ROCM.package])?;
    let scratch = tempfile::tempdir_in(&prefix)?;
    let debian = Downloads::new(scratch.path());
    run(&mut debian.apt("download libamdhip64-dev"))?;
    debian.extract(scratch.path())?;
    fs::create_dir_all(prefix.join("include"))?;
    Ok(fs::rename(scratch.path().join("usr/include/hip"), prefix.join("include/hip"))?)
}
