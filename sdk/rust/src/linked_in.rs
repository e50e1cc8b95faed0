//! The built-in plugins. No other code in this crate or in the runtime names a plugin.

use oxccl_context::LinkedIn;

pub(crate) static LINKED_IN: LinkedIn = LinkedIn {
    plugins: &[
        &oxccl_shm::ENTRY,
        &oxccl_p2p::ENTRY,
        &oxccl_nccl_net::ENTRY,
        &oxccl_socket::ENTRY,
        &oxccl_algorithms::ENTRY,
        &oxccl_nccl_tuner::ENTRY,
        &oxccl_nccl_profiler::ENTRY,
    ],
    // NCCL's algorithm names that oxccl does not share. All except PAT need NVIDIA's network or
    // switch hardware, so they are accepted and select nothing.
    aliases: &[
        ("PAT", Some("circulant")),
        ("CollNetDirect", None),
        ("CollNetChain", None),
        ("NVLS", None),
        ("NVLSTree", None),
    ],
};
