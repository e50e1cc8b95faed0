//! Compiles the kernels with hiprtc, so that the plugin needs no compiler when it runs.

use oxccl_gpu_kernels::Compiler;

/// MI200 and MI300. Code for an AMD GPU runs only on its own architecture.
const ARCHITECTURES: &str = "gfx942,gfx90a";

fn main() -> anyhow::Result<()> {
    let hiprtc = Compiler::find("hiprtc", "HIP_PATH", "/opt/rocm")?;
    hiprtc.embed("OXCCL_BUILD_ROCM_ARCHITECTURES", ARCHITECTURES, |architecture| {
        let options = [
            &format!("--offload-arch={architecture}"),
            "-std=c++17",
            "-O3",
            "-ffp-contract=off",
            "-fno-gpu-flush-denormals-to-zero",
            "-fhip-fp32-correctly-rounded-divide-sqrt",
        ];
        (options.map(String::from).into(), "Code")
    })
}
