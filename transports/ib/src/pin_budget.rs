//! Keeps pinned buffers from using up a limit on locked memory. A buffer that is refused can be
//! copied, but a connection that cannot pin its own memory cannot be made.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

/// Connections are left half of the limit, but no more than this.
const MAX_KEPT_FOR_CONNECTIONS: u64 = 1 << 30;

/// The bytes of the buffers that this process has pinned. The kernel counts a page again for each
/// region that holds it, and so does this.
static PINNED: AtomicU64 = AtomicU64::new(0);

/// A buffer's part of the limit, until this is dropped.
pub(crate) struct PinnedBytes(u64);

impl PinnedBytes {
    /// Fails as the kernel does at the limit, unless the buffer fits.
    pub(crate) fn reserve(size: usize) -> io::Result<Self> {
        let is_exempt = || {
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        };
        Self::reserve_under(size as u64, getrlimit(Resource::Memlock).current, is_exempt)
    }

    fn reserve_under(
        size: u64,
        limit: Option<u64>,
        is_exempt: impl FnOnce() -> bool,
    ) -> io::Result<Self> {
        let total = PINNED.fetch_add(size, Relaxed) + size;
        let reserved = Self(size);
        let fits = |limit: u64| total <= limit - MAX_KEPT_FOR_CONNECTIONS.min(limit / 2);
        match limit.is_none_or(fits) || is_exempt() {
            true => Ok(reserved),
            false => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
        }
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_get_half_of_a_limit_that_applies() {
        let reserve = |size, limit| PinnedBytes::reserve_under(size, limit, || false);
        let first = reserve(300, Some(1000)).unwrap();
        assert!(reserve(201, Some(1000)).is_err() && reserve(200, Some(1000)).is_ok());
        assert!(reserve(201, None).is_ok());
        assert!(PinnedBytes::reserve_under(201, Some(1000), || true).is_ok());
        drop(first);
        assert!(reserve(500, Some(1000)).is_ok() && reserve(63 << 30, Some(64 << 30)).is_ok());
    }
}
