//! The system's limits on memory, descriptors and files, for code that must fail instead of abort.
//!
//! [`Limit`] is the error, and prints the limit's name and value. [`reserve`] and [`try_filled`]
//! allocate without aborting. The `check_` functions probe whether a resource is available. The
//! runtime also uses them to find the cause of a plugin's error, whose text it never parses.

use std::{fmt, io, ptr};

use rustix::{
    event::{EventfdFlags, eventfd},
    io::Errno,
    mm::{MapFlags, ProtFlags, mmap_anonymous, munmap},
    process::{Resource, getrlimit},
};

/// The memory that a large allocation must leave free. A failed small allocation aborts the
/// process, and even reporting an error needs small allocations.
const HEADROOM: usize = 1 << 20;

/// Allocations below this size may use the [`HEADROOM`], and do not check for it.
const SMALL: usize = 64 << 10;

/// What has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Memory, or address space.
    Memory,
    /// The process's file descriptors.
    Descriptors,
    /// The whole system's open files.
    SystemFiles,
    /// The size of a file, which shared memory is.
    FileSize,
}

impl Limit {
    /// The limit that caused `error`, if any.
    pub fn from_io_error(error: &io::Error) -> Option<Self> {
        Errno::from_io_error(error).and_then(Self::of)
    }

    fn of(errno: Errno) -> Option<Self> {
        match errno {
            Errno::NOMEM => Some(Self::Memory),
            Errno::MFILE => Some(Self::Descriptors),
            Errno::NFILE => Some(Self::SystemFiles),
            Errno::FBIG => Some(Self::FileSize),
            _ => None,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Each limit that is set, in the unit that its text gives.
        let named = |name: &str, resource, (unit, suffix): (u64, &str)| {
            let value = getrlimit(resource).current? / unit;
            Some(format!("the limit on {name} is {value}{suffix}"))
        };
        let kibibytes = (1024, " KiB");
        let bytes = (1, " bytes");
        let count = (1, "");
        let (limits, otherwise) = match self {
            Self::Memory => (
                [
                    named("address space (ulimit -v)", Resource::As, kibibytes),
                    named("data (ulimit -d)", Resource::Data, kibibytes),
                ],
                "the system has no more memory to give; free some, or see vm.overcommit_memory \
                 and vm.max_map_count",
            ),
            Self::Descriptors => (
                [named("open files (ulimit -n)", Resource::Nofile, count), None],
                "the process has too many open files; raise fs.nr_open",
            ),
            Self::SystemFiles => {
                ([None, None], "the system has too many open files; raise fs.file-max")
            }
            Self::FileSize => (
                [named("the size of a file (ulimit -f)", Resource::Fsize, bytes), None],
                "the system allows no file so large",
            ),
        };
        match limits {
            [Some(first), Some(second)] => write!(f, "{first} and {second}; raise them"),
            [Some(only), None] | [None, Some(only)] => write!(f, "{only}; raise it"),
            [None, None] => f.write_str(otherwise),
        }
    }
}

impl std::error::Error for Limit {}

/// The text of a system error, followed by the limit that caused it, if any.
pub fn explain(error: impl Into<io::Error>) -> String {
    let error = error.into();
    match Limit::from_io_error(&error) {
        Some(limit) => format!("{error}: {limit}"),
        None => error.to_string(),
    }
}

/// Fails unless `bytes` more of memory are available, with room left for small allocations.
pub fn check_memory(bytes: usize) -> Result<(), Limit> {
    let size = bytes.saturating_add(HEADROOM);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address, and nothing uses the pages before they are unmapped.
    let tried = unsafe {
        mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE)
            .and_then(|address| munmap(address, size))
    };
    tried.err().and_then(Limit::of).map_or(Ok(()), Err)
}

/// Fails unless `count` more descriptors could be opened, if need be with a higher soft limit.
pub fn check_descriptors(count: usize) -> Result<(), Limit> {
    crate::reserve_descriptors(count);
    let opened: Result<Vec<_>, _> = (0..count).map(|_| eventfd(0, EventfdFlags::CLOEXEC)).collect();
    opened.err().and_then(Limit::of).map_or(Ok(()), Err)
}

/// Fails if a file may not have this many `bytes`. Growing a file past the limit would raise
/// `SIGXFSZ`, which ends the process.
pub fn check_file_size(bytes: usize) -> Result<(), Limit> {
    let is_over = getrlimit(Resource::Fsize).current.is_some_and(|limit| bytes as u64 > limit);
    if is_over { Err(Limit::FileSize) } else { Ok(()) }
}

/// Makes room for `more` elements. After an error the vector is empty, and its memory is free.
pub fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<(), Limit> {
    if vector.capacity() - vector.len() >= more {
        return Ok(());
    }
    let reserved = vector.try_reserve(more).map_err(|_| Limit::Memory);
    let is_small = vector.capacity() * size_of::<T>() < SMALL;
    reserved
        .and_then(|()| if is_small { Ok(()) } else { check_memory(0) })
        .inspect_err(|_| *vector = Vec::new())
}

/// Like `vec![value; len]`, but fails instead of aborting when memory is short.
pub fn try_filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>, Limit> {
    let mut vector = Vec::new();
    reserve(&mut vector, len)?;
    vector.resize(len, value);
    Ok(vector)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_memory_than_there_is_is_an_error() {
        assert_eq!(try_filled(7_u8, 3), Ok(vec![7; 3]));
        assert_eq!([check_memory(0), check_memory(1 << 60)], [Ok(()), Err(Limit::Memory)]);
        for len in [1 << 57, usize::MAX] {
            assert_eq!(try_filled(0_u32, len), Err(Limit::Memory));
        }
    }

    #[test]
    fn an_error_names_a_limit_only_if_the_limit_caused_it() {
        let limit = getrlimit(Resource::Nofile).current.unwrap();
        assert!(explain(Errno::MFILE).ends_with(&format!("(ulimit -n) is {limit}; raise it")));
        assert_eq!(explain(Errno::ACCESS), Errno::ACCESS.to_string());
    }
}
