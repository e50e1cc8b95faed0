//! Compiles the kernels with NVRTC, so that the plugin needs only the driver when it runs.

use oxccl_gpu_kernels::Compiler;

/// Machine code runs on its own generation, with any driver of the compiler's major version or
/// later. Those that the compiler does not know are left out: Blackwell needs NVRTC 12.8.
const MACHINE_CODE: [&str; 4] = ["sm_90", "sm_80", "sm_100", "sm_120"];
/// PTX runs on the rest, but only with a driver as new as the compiler. It comes last, because the
/// plugin loads the first image that fits.
const PTX: &str = "compute_75";

fn main() -> anyhow::Result<()> {
    let nvrtc = Compiler::find("nvrtc", "CUDA_PATH", "/usr/local/cuda")?;
    let known = nvrtc.nvidia_architectures()?;
    let machine_code = MACHINE_CODE.into_iter().filter(|name| known.iter().any(|it| it == name));
    let default = Vec::from_iter(machine_code.chain([PTX])).join(",");
    nvrtc.embed("OXCCL_BUILD_CUDA_ARCHITECTURES", &default, |architecture| {
        let target = format!("--gpu-architecture={architecture}");
        let options = [&target, "--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true"];
        (
            options.map(String::from).into(),
            if architecture.starts_with("sm") { "CUBIN" } else { "PTX" },
        )
    })
}
