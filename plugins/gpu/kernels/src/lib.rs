//! The kernels of the CUDA and ROCm plugins. There is one source, in `source/`. A [`Compiler`]
//! builds it for GPUs with NVRTC or hiprtc when the plugins are built, and tests compile it for the
//! CPU.

mod compiler;
pub mod layout;

pub use compiler::Compiler;

macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("../source/", $name))),*)
    };
}

/// The kernels' source, after `machine`, which must define everything that `source/gpu.cuh` does.
pub fn source(machine: &str) -> String {
    const TYPES: &str = "using u8 = unsigned char; using u16 = unsigned short; \
                         using u32 = unsigned; using u64 = unsigned long long;\n";
    let kernels = files!(
        "words.cuh",
        "numbers.cuh",
        "data.cuh",
        "block.cuh",
        "batch.cuh",
        "flags.cuh",
        "exchange.cuh",
        "kernel_plan.cuh",
        "fifo.cuh",
        "interpreter.cuh",
        "kernels.cuh"
    );
    [TYPES, &layout::definitions(), machine, kernels].concat()
}

/// The kernels' source for a GPU of either vendor.
fn gpu_source() -> String {
    source(files!("gpu.cuh"))
}
