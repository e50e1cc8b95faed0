//! What the plugins `nccl-net`, `nccl-tuner` and `nccl-profiler` share. A [`NcclKind`] finds NCCL's
//! plugins of one kind by NCCL's rules, calls their functions, and takes their log lines.

mod log;
mod search;

use std::ops::RangeInclusive;

pub use search::{Candidate, ExportedTable};

/// One of NCCL's kinds of plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NcclKind {
    /// A network.
    Net,
    /// A tuner.
    Tuner,
    /// A profiler.
    Profiler,
}

impl NcclKind {
    /// The setting that names the plugin, without its prefix.
    pub const fn setting(self) -> &'static str {
        match self {
            Self::Net => "NET_PLUGIN",
            Self::Tuner => "TUNER_PLUGIN",
            Self::Profiler => "PROFILER_PLUGIN",
        }
    }

    /// How the names of the files start, for NCCL and for RCCL.
    const fn prefixes(self) -> [&'static str; 2] {
        match self {
            Self::Net => ["libnccl-net", "librccl-net"],
            Self::Tuner => ["libnccl-tuner", "librccl-tuner"],
            Self::Profiler => ["libnccl-profiler", "librccl-profiler"],
        }
    }

    /// The name of the exported table without its version, and the versions that oxccl runs.
    const fn symbol(self) -> (&'static str, RangeInclusive<u8>) {
        match self {
            Self::Net => ("ncclNetPlugin_v", oxccl_nccl_abi::VERSIONS),
            Self::Tuner => ("ncclTunerPlugin_v", 2..=6),
            Self::Profiler => ("ncclProfiler_v", 1..=6),
        }
    }
}
