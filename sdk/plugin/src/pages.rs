//! Anonymous memory that another process of the same user can map.

mod file_server;

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    ptr,
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use oxccl_os::{check_file_size, explain, reserve_descriptors};
use rustix::{
    fs::{FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags},
    mm::{MapFlags, MremapFlags, ProtFlags},
    rand::GetRandomFlags,
};

use self::file_server::{ServedFile, ServerName};
use crate::{Error, Handle, Region, Result};

/// Where to find the pages, and a random token that proves that they are the right pages.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct PagesId {
    process: u32,
    descriptor: i32,
    token: [u64; 2],
    size: usize,
    /// Where the creator serves the file, or zeros if it does not.
    server: ServerName,
}

impl PagesId {
    fn file_name(&self) -> String {
        format!("oxccl-{:016x}{:016x}", self.token[0], self.token[1])
    }

    /// A path to the `found` file, if that file holds these pages.
    fn checked_path(&self, found: &OwnedFd) -> io::Result<String> {
        let path = format!("/proc/self/fd/{}", found.as_raw_fd());
        let expected = format!("/memfd:{} (deleted)", self.file_name());
        let is_expected = fs::read_link(&path)?.as_os_str() == expected.as_str();
        is_expected.then_some(path).ok_or_else(|| io::Error::other("it is another file"))
    }
}

/// A [`Region`] of anonymous memory that another process of the same user can map.
///
/// The memory is a memfd, so it takes no space in `/dev/shm` and is freed with the last process
/// that maps it. A peer opens it through `/proc`. A peer in another user or PID namespace cannot, and
/// gets the descriptor over an abstract Unix socket, so it must share the creator's network namespace.
/// The creator holds one descriptor for the memory, and one socket and thread for all its pages.
#[derive(Debug)]
pub struct SharedPages {
    address: *mut u8,
    name: PagesId,
    /// Held by the creator only.
    file: Option<Arc<OwnedFd>>,
    _served: Option<ServedFile>,
}

// SAFETY: a mapping belongs to the process, and this type never reads or writes through it.
unsafe impl Send for SharedPages {}
// SAFETY: this type never reads or writes through the mapping, so sharing it cannot race.
unsafe impl Sync for SharedPages {}

impl SharedPages {
    /// Creates `size` zeroed bytes, which use no memory until they are touched.
    pub fn create(size: usize) -> Result<Self> {
        let create = || -> rustix::io::Result<Self> {
            let mut name = PagesId { process: std::process::id(), size, ..PagesId::zeroed() };
            let token = bytemuck::bytes_of_mut(&mut name.token);
            rustix::rand::getrandom(token, GetRandomFlags::empty())?;
            // No huge pages: they would commit the memory at once, to gain about 5% at 16 MiB.
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = rustix::fs::memfd_create(name.file_name(), flags)?;
            rustix::fs::ftruncate(&file, size as u64)?;
            // A file that shrank would turn a peer's read into SIGBUS.
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
            name.descriptor = file.as_raw_fd();
            let address = map(&file, size)?;
            let file = Arc::new(file);
            // Most peers need no server, so the pages are of use without it.
            let served = ServedFile::new(name.token, file.clone()).ok();
            name.server = served.as_ref().map_or(name.server, ServedFile::server_name);
            Ok(Self { address, name, file: Some(file), _served: served })
        };
        let failed = |why| Error::new(format!("cannot make {size} bytes of shared memory: {why}"));
        reserve_descriptors(1);
        check_file_size(size).map_err(|limit| failed(limit.to_string()))?;
        create().map_err(|error| failed(explain(error)))
    }

    /// Maps the pages that a peer's [`Region::handle`] names.
    pub fn open(handle: &Handle) -> Result<Self> {
        let name: PagesId = bytemuck::pod_read_unaligned(&handle.0[..size_of::<PagesId>()]);
        let path = format!("/proc/{}/fd/{}", name.process, name.descriptor);
        let by_path = || -> io::Result<_> {
            // In another PID namespace the path names an unrelated file, so check it before opening
            // it.
            let found = rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            fs::File::options().read(true).write(true).open(name.checked_path(&found)?)
        };
        let by_socket = || -> io::Result<_> {
            let file = file_server::fetch(name.server, name.token)?;
            name.checked_path(&file).map(|_| fs::File::from(file))
        };
        let failed = |why| Error::new(format!("cannot map a peer's memory at {path}: {why}"));
        let file = by_path().or_else(|first| {
            let both = |e| {
                format!("{}; and asking the peer for it failed: {}", explain(first), explain(e))
            };
            by_socket().map_err(both).map_err(failed)
        })?;
        let open = || -> io::Result<Self> {
            if file.metadata()?.len() < name.size as u64 {
                return Err(io::Error::other("it is too short"));
            }
            Ok(Self { address: map(&file, name.size)?, name, file: None, _served: None })
        };
        open().map_err(|e| failed(explain(e)))
    }

    /// In the creator, frees the memory at once, so that every mapping reads as zeros. In a peer or
    /// a forked child, this does nothing.
    pub fn discard(&mut self) -> Result<()> {
        if let Some(file) = self.file.as_ref().filter(|_| self.name.process == std::process::id()) {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let pages = self.name.size.next_multiple_of(rustix::param::page_size());
            rustix::fs::fallocate(file, flags, 0, pages as u64)?;
        }
        Ok(())
    }

    /// Replaces whole pages of a mapping with private copies. Other mappings keep the old pages.
    ///
    /// # Safety
    /// The range must be empty, or lie in live `SharedPages` and be otherwise unused in this
    /// process.
    pub unsafe fn unshare(address: usize, size: usize) -> Result<()> {
        let pages = ptr::with_exposed_provenance_mut::<u8>(address);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the copy is a new mapping, and the caller lets it replace the pages.
        let replace = || unsafe {
            let copy =
                rustix::mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE)?;
            copy.cast::<u8>().copy_from_nonoverlapping(pages, size);
            rustix::mm::mremap_fixed(copy, size, size, MremapFlags::MAYMOVE, pages.cast()).map(drop)
        };
        let failed = |error| Error::new(format!("cannot unshare {size} bytes: {}", explain(error)));
        if size == 0 { Ok(()) } else { replace().map_err(failed) }
    }
}

fn map(file: impl AsFd, size: usize) -> rustix::io::Result<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address, so no existing memory is replaced.
    Ok(unsafe { rustix::mm::mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, 0) }?
        .cast())
}

// SAFETY: the mapping is readable and writable, of a file that cannot shrink, until `drop`.
unsafe impl Region for SharedPages {
    fn address(&self) -> *mut u8 {
        self.address
    }

    fn size(&self) -> usize {
        self.name.size
    }

    fn handle(&self) -> Handle {
        let mut handle = Handle([0; _]);
        handle.0[..size_of::<PagesId>()].copy_from_slice(bytemuck::bytes_of(&self.name));
        handle
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` created, and users of a region must not outlive
        // it.
        let _ = unsafe { rustix::mm::munmap(self.address.cast(), self.name.size) };
    }
}

/// Flips the bits of a handle that are set in `bytes`, except those of the process id. Panics if
/// the handle then opens other pages, or more pages than exist.
#[cfg(any(fuzzing, test))]
pub fn fuzz_pages_handle(bytes: &[u8]) {
    let pages = SharedPages::create(5000).expect("a process can share a little memory");
    let mut handle = pages.handle();
    handle.0[size_of::<u32>()..].iter_mut().zip(bytes).for_each(|(byte, bits)| *byte ^= bits);
    match SharedPages::open(&handle) {
        Ok(found) => assert!(found.name.token == pages.name.token && found.size() <= pages.size()),
        Err(error) => assert_ne!(handle, pages.handle(), "{error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_that_proc_does_not_show_come_by_socket_for_their_token_while_they_exist() {
        let [pages, other] = [(); 2].map(|()| SharedPages::create(5000).unwrap());
        let open = |change: fn(&mut PagesId), mut name: PagesId| {
            name.process = 0;
            change(&mut name);
            let mut handle = Handle([0; _]);
            handle.0[..size_of::<PagesId>()].copy_from_slice(bytemuck::bytes_of(&name));
            SharedPages::open(&handle)
        };
        let name = pages.name;
        let mapped = open(|_| {}, name).unwrap();
        // SAFETY: both regions have the byte, and nothing else uses it.
        unsafe {
            pages.address.add(4999).write(7);
            assert_eq!(mapped.address.add(4999).read_volatile(), 7);
        }
        assert!(open(|name| name.token[1] ^= 1, name).is_err());
        drop(pages);
        assert!(open(|_| {}, name).is_err());
        assert!(open(|_| {}, other.name).is_ok());
    }

    #[test]
    fn unshared_pages_keep_their_bytes_and_miss_a_peers_later_writes() {
        let page = rustix::param::page_size();
        let pages = SharedPages::create(3 * page).unwrap();
        let mapped = SharedPages::open(&pages.handle()).unwrap();
        // SAFETY: both regions have three pages, and nothing else uses them.
        let seen = unsafe {
            mapped.address.write_bytes(1, 3 * page);
            SharedPages::unshare(pages.address.add(page).expose_provenance(), page).unwrap();
            mapped.address.write_bytes(2, 3 * page);
            [0, 1, 2].map(|index| pages.address.add(index * page).read_volatile())
        };
        assert_eq!(seen, [2, 1, 2]);
    }

    #[test]
    fn a_handle_with_any_bit_changed_opens_its_own_pages_or_none() {
        fuzz_pages_handle(&[]);
        for bit in 0..8 * size_of::<PagesId>() {
            fuzz_pages_handle(&[vec![0; bit / 8], vec![1 << (bit % 8)]].concat());
        }
    }
}
