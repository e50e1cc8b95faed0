//! Isolates the jobs from the machine's network and its `/dev/shm`. MPI launchers listen on every
//! interface whatever their options say, and a killed peer leaves its shared memory segments
//! behind.

use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io, mem};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{CpuSet, UnshareFlags, sched_getaffinity, sched_setaffinity, unshare_unsafe};
use socket2::{Domain, Socket, Type};

/// Moves this single-threaded process to a new network namespace that has only `lo`, with the host
/// name `localhost`. If the system forbids namespaces, each library is only configured to use `lo`.
pub(crate) fn own_network() -> Result<()> {
    let user = geteuid().as_raw();
    let group = getegid().as_raw();
    let mut namespaces = UnshareFlags::NEWNET | UnshareFlags::NEWUTS;
    namespaces.set(UnshareFlags::NEWUSER, user != 0);
    if !can_enter(namespaces) {
        eprintln!("compare: no network namespace here; each library is told to use `lo` instead");
        return Ok(());
    }
    enter(namespaces).context("cannot make a network namespace")?;
    if user != 0 {
        fs::write("/proc/self/setgroups", "deny")
            .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
            .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
            .context("cannot keep this user in a user namespace")?;
    }
    rustix::system::sethostname(b"localhost").context("cannot name the namespace's host")?;
    bring_up_lo().context("cannot bring up the namespace's loopback interface")
}

/// Mounts an empty `/dev/shm` that disappears with this process's last descendant, and returns its
/// path. Returns `None` if the system forbids the mount, or if the mount would hide the rank
/// programs.
pub(crate) fn own_shared_memory() -> Option<&'static Path> {
    let directory = Path::new("/dev/shm");
    if env::current_exe().ok()?.starts_with(directory) {
        return None;
    }
    enter(UnshareFlags::NEWNS).ok()?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).ok()?;
    mount("tmpfs", directory, "tmpfs", MountFlags::empty(), None).ok()?;
    Some(directory)
}

/// The bytes that `lo` has carried so far.
pub(crate) fn loopback_bytes() -> Result<usize> {
    let table = fs::read_to_string("/proc/self/net/dev")?;
    let counts = table.lines().find_map(|line| line.trim_start().strip_prefix("lo:"));
    let bytes = counts.and_then(|counts| counts.split_whitespace().next());
    Ok(bytes.context("there is no loopback interface")?.parse()?)
}

/// Runs `work` on at most `cores` CPUs. Child processes inherit the limit.
pub(crate) fn on_cores<T>(cores: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let allowed = sched_getaffinity(None)?;
    let Some(shares) = oxccl_launch::core_shares(cores)? else { return work() };
    let mut fewer = CpuSet::new();
    shares.iter().for_each(|share| fewer.set(share[0]));
    sched_setaffinity(None, &fewer)?;
    let outcome = work();
    sched_setaffinity(None, &allowed)?;
    outcome
}

/// Tests the namespaces in a child process. Entering them cannot be undone, and some systems let a
/// user create namespaces but grant no rights inside.
fn can_enter(namespaces: UnshareFlags) -> bool {
    let mut trial = Command::new("true");
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { trial.pre_exec(move || enter(namespaces).and_then(|()| bring_up_lo())) };
    trial.status().is_ok()
}

fn enter(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: the flags name namespaces only; the table of file descriptors stays shared.
    Ok(unsafe { unshare_unsafe(namespaces) }?)
}

fn bring_up_lo() -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: zero is a valid `ifreq`, which is what this ioctl reads, and its name stays
    // terminated.
    let result = unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
