//! Places shared memory on the NUMA node of the rank that reads it. A remote write is buffered, but
//! a remote read stalls the core.

use rustix::param::page_size;

use crate::RawBuf;

/// The most nodes that Linux supports.
const MAX_NODES: usize = 1024;

/// Asks for the untouched pages that start in `memory` to be on `node`, whichever process touches
/// them first. Containers often forbid the request, and the memory then works as well from afar.
#[cold]
pub(super) fn prefer_node(memory: RawBuf, node: u16) {
    let mut nodes = [0_u64; MAX_NODES / 64];
    nodes[usize::from(node) % MAX_NODES / 64] = 1 << (node % 64);
    let skipped = memory.start().align_offset(page_size());
    let Some(pages) = memory.get(skipped, memory.size().wrapping_sub(skipped)) else { return };
    let (start, len) = (pages.start(), pages.size());
    // SAFETY: the call changes no contents, and reads only `nodes`. The kernel ignores the last bit
    // of the length that it is given.
    unsafe {
        libc::syscall(libc::SYS_mbind, start, len, libc::MPOL_PREFERRED, &nodes, MAX_NODES + 1, 0)
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AlignedBuf;

    /// The policy of the page at `address` and its first 64 nodes, if this process may ask.
    fn policy_at(address: *mut u8) -> Option<(i32, u64)> {
        const OF_ADDRESS: usize = 2;
        let (mut mode, mut nodes) = (0, [0_u64; MAX_NODES / 64]);
        // SAFETY: the call writes only `mode` and `nodes`.
        let result = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &mut mode,
                &mut nodes,
                MAX_NODES,
                address,
                OF_ADDRESS,
            )
        };
        (result == 0).then_some((mode, nodes[0]))
    }

    #[test]
    fn only_the_pages_that_start_in_the_range_get_the_policy() {
        let page = page_size();
        let memory = AlignedBuf::in_own_pages(4 * page, "for a test").unwrap();
        prefer_node(memory.all().part(100, 2 * page), 0);
        let policies = [0, 1, 2, 3].map(|index| policy_at(memory.all().skip(index * page).start()));
        let [default, preferred] = [(libc::MPOL_DEFAULT, 0), (libc::MPOL_PREFERRED, 1)].map(Some);
        assert!(
            policies == [default, preferred, preferred, default] || policies == [None; 4],
            "{policies:?}"
        );
    }
}
