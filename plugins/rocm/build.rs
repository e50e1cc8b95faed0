//! Compiles the kernels with hiprtc, so that the plugin needs no compiler when it runs.

use oxccl_gpu_kernels::Compiler;

/// MI300, MI200 and MI350. Code for an AMD GPU runs only on its own architecture. Those that the
/// compiler does not know are left out: HIP 6.3 lacks MI350.
const ARCHITECTURES: [&str; 3] = ["gfx942", "gfx90a", "gfx950"];

fn main() -> anyhow::Result<()> {
    let hiprtc = Compiler::find("hiprtc", "HIP_PATH", "/opt/rocm")?;
    let known = hiprtc.amd_architectures()?;
    let default = ARCHITECTURES.into_iter().filter(|name| known.iter().any(|it| it == name));
    let default = Vec::from_iter(default).join(",");
    hiprtc.embed("OXCCL_BUILD_ROCM_ARCHITECTURES", &default, |architecture| {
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
