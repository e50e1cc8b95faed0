//! Error messages for verbs failures: what happened, and what to check.

use std::io;

use oxccl_sdk::{Error, MemoryKind};
use rustix::process::{Resource, getrlimit};

/// The status of a work request that was only flushed, because of some other failure.
pub(crate) const FLUSHED: u32 = 5;

/// The error for a completion whose `status` is not success.
pub(crate) fn completion(status: u32, vendor: u32) -> Error {
    const OWN: &str = "Check whether this port is down (`rdma link`), and this host's kernel log";
    const PEERS: &str = "Check the peer's log, and the kernel log on its host";
    const MTUS: &str = "Check that the MTUs of both ports, and of the switches, agree";
    const MEMORY: &str = "Check that no buffer was freed in use, and for GPU memory that ACS and \
                          the IOMMU let the adapter reach it";
    const PATH: &str = "Check that the peer is alive, both ports (`rdma link`), the path between \
                        them, and on RoCE IB_GID_INDEX and flow control; on a congested fabric \
                        raise IB_TIMEOUT";
    let (name, check) = match status {
        1 => ("local length error", MTUS),
        2 => ("local queue pair error", OWN),
        4 => ("local protection error", MEMORY),
        FLUSHED => ("work flushed", OWN),
        9 => ("remote invalid request", MTUS),
        10 => ("remote access error", PEERS),
        11 => ("remote operation error", PEERS),
        12 => ("retries exceeded", PATH),
        13 => ("receiver not ready", PEERS),
        _ => ("adapter error", OWN),
    };
    Error::new(format!("completion status {status} ({name}), vendor error {vendor:#x}. {check}"))
}

/// The error for a call that pins memory of some `kind`, and failed to do `what`.
pub(crate) fn pin_error(what: &str, kind: MemoryKind, error: &io::Error) -> Error {
    let check = pin_advice(kind, error, getrlimit(Resource::Memlock).current);
    Error::new(format!("cannot {what}: {error}{check}"))
}

fn pin_advice(kind: MemoryKind, error: &io::Error, limit: Option<u64>) -> String {
    match (kind, error.raw_os_error(), limit) {
        (MemoryKind::DEVICE, ..) => ". Check that the GPU's peer-memory module is loaded".into(),
        (MemoryKind::DMA_BUF, ..) => ". Check that the adapter's driver takes dma-bufs".into(),
        (_, Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => format!(
            ". This process may lock only {} KiB: set `ulimit -l unlimited`, or in Docker \
             `--ulimit memlock=-1`",
            limit >> 10
        ),
        (_, Some(libc::EFAULT | libc::EOPNOTSUPP), _) => {
            ". The kernel does not pin every kind of memory, such as a file that is mapped for \
             writing"
                .into()
        }
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_status_says_what_to_check() {
        for status in 1..30 {
            let text = completion(status, 0x81).to_string();
            assert!(text.starts_with(&format!("completion status {status} (")), "{text}");
            assert!(text.contains("vendor error 0x81") && text.contains("Check"), "{text}");
        }
        assert!(completion(12, 0).to_string().contains("IB_TIMEOUT"));
    }

    #[test]
    fn the_limit_on_locked_memory_is_blamed_only_where_it_may_be_the_cause() {
        let advice =
            |kind, code, limit| pin_advice(kind, &io::Error::from_raw_os_error(code), limit);
        let low = advice(MemoryKind::HOST, libc::ENOMEM, Some(65536));
        assert!(low.contains("only 64 KiB") && low.contains("ulimit -l"), "{low}");
        assert_eq!(advice(MemoryKind::HOST, libc::ENOMEM, None), "");
        let mapped = advice(MemoryKind::HOST, libc::EFAULT, Some(65536));
        assert!(mapped.contains("a file that is mapped") && !mapped.contains("ulimit"), "{mapped}");
        assert!(advice(MemoryKind::DEVICE, libc::EFAULT, Some(65536)).contains("peer-memory"));
    }
}
