//! Raises the soft limit on file descriptors.
//!
//! The limit is raised only when it is about to be reached, because `select` cannot watch a
//! descriptor above 1,023, and child processes inherit the limit.

use std::os::fd::{AsRawFd, RawFd};

use rustix::{
    event::{EventfdFlags, eventfd},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

/// How many descriptors are kept free for the program, and for libraries that plugins call.
const SPARE: u64 = 128;

/// Raises the soft limit to twice its value or to `wanted`, whichever is more, but not above the
/// hard limit. Returns whether it rose.
pub fn raise_descriptor_limit(wanted: u64) -> bool {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return false };
    let raised = wanted.max(2 * soft).max(soft + SPARE).min(maximum.unwrap_or(u64::MAX));
    raised > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok()
}

/// Raises the soft limit if the descriptor that was just `opened` is near it. The kernel gives out
/// the lowest free number, so that many descriptors are in use.
pub fn keep_descriptors_spare(opened: RawFd) {
    if getrlimit(Resource::Nofile).current.is_some_and(|soft| soft < opened as u64 + SPARE) {
        raise_descriptor_limit(opened as u64 + SPARE);
    }
}

/// Raises the soft limit if `count` more descriptors would come near it.
pub fn reserve_descriptors(count: usize) {
    match eventfd(0, EventfdFlags::CLOEXEC) {
        Ok(next) => keep_descriptors_spare(next.as_raw_fd().saturating_add_unsigned(count as u32)),
        Err(rustix::io::Errno::MFILE) => _ = raise_descriptor_limit(count as u64),
        Err(_) => {}
    }
}
