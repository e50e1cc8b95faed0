//! Compiles the kernels with NVRTC, so that the plugin needs only the driver when it runs.

use oxccl_gpu_kernels::Compiler;

/// The driver loads the first image that fits. Machine code runs on its own generation, with any
/// driver of the compiler's major version or later. PTX runs on the rest, but only with a driver as
/// new as the compiler.
const ARCHITECTURES: &str = "sm_90,sm_80,compute_75";

fn main() -> anyhow::Result<()> {
    let nvrtc = Compiler::find("nvrtc", "CUDA_PATH", "/usr/local/cuda")?;
    nvrtc.embed("OXCCL_BUILD_CUDA_ARCHITECTURES", ARCHITECTURES, |architecture| {
        let target = format!("--gpu-architecture={architecture}");
        let options = [&target, "--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true"];
        (
            options.map(String::from).into(),
            if architecture.starts_with("sm") { "CUBIN" } else { "PTX" },
        )
    })
}
