//! The plugins that every program has. Nothing else in this crate or the runtime names one.

use oxccl_context::LinkedIn;

pub(crate) static LINKED_IN: LinkedIn = LinkedIn {
    plugins: &[
        &oxccl_shm::ENTRY,
        &oxccl_p2p::ENTRY,
        &oxccl_nccl_net::ENTRY,
        &oxccl_socket::ENTRY,
        &oxccl_algorithms::ENTRY,
    ],
    // NCCL's names that are not also ours. All but the first need hardware of NCCL's own, and asking
    // for one is no mistake.
    aliases: &[
        ("PAT", Some("circulant")),
        ("CollNetDirect", None),
        ("CollNetChain", None),
        ("NVLS", None),
        ("NVLSTree", None),
    ],
};
