//! Parsers of bytes from another rank, a launcher or an unauthenticated peer.

use oxccl_bootstrap::fuzz as bootstrap;
use oxccl_launchers::fuzz as launchers;

use crate::FuzzTarget;

const fn target(name: &'static str, run: fn(&[u8])) -> FuzzTarget {
    FuzzTarget { name, seeds: &[], run }
}

/// A frame's header with the right magic number.
const HEADER: [u8; 48] = {
    let mut header = [0; _];
    header[12] = 1;
    header
};

pub(crate) const TARGETS: &[FuzzTarget] = &[
    target("control-frames", bootstrap::fuzz_frames),
    target("join-requests", bootstrap::fuzz_join_requests),
    target("join-result", bootstrap::fuzz_join_result),
    target("job-id-and-messages", bootstrap::fuzz_id_and_messages),
    FuzzTarget {
        name: "pmi-reply",
        seeds: &[b"cmd=get_result rc=0 value=1f\n"],
        run: launchers::fuzz_pmi_reply,
    },
    FuzzTarget {
        name: "slurm-hosts",
        seeds: &[b"rack[1-2]-n[07,09-12],other"],
        run: launchers::fuzz_slurm_hosts,
    },
    target("sealed-id", launchers::fuzz_sealed_id),
    FuzzTarget {
        name: "torch-store",
        seeds: &[b"\x03\0\0\0\0\0\0\0abc"],
        run: launchers::fuzz_torch_store,
    },
    target("status-report", oxccl_context::fuzz_report),
    target("rank-status", oxccl_engine::fuzz_status),
    target("control-message", oxccl_engine::fuzz_control_message),
    FuzzTarget { name: "net-message", seeds: &[&HEADER], run: oxccl_link::fuzz_net_message },
    FuzzTarget { name: "shm-frame", seeds: &[&HEADER], run: oxccl_link::fuzz_shm_frame },
    target("tagged-frame", oxccl_engine::fuzz_tagged_frame),
    FuzzTarget {
        name: "stream",
        seeds: &[b"\x09\x03\0\0\0\0\0\0\0abc"],
        run: oxccl_sdk::fuzz_stream,
    },
    target("pages-handle", oxccl_sdk::fuzz_pages_handle),
    FuzzTarget {
        name: "socket-address",
        seeds: &[b"1f 192.0.2.1:8 [2001:db8::1]:7"],
        run: oxccl_socket::fuzz_socket_address,
    },
    target("ib-handshake", oxccl_ib::fuzz_handshake),
    FuzzTarget {
        name: "ib-hca-grammar",
        seeds: &[b"^=mlx5_0:1:2:3,mlx5_1"],
        run: oxccl_ib::fuzz_hca,
    },
];
