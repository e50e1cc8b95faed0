//! Keeps the jobs away from the machine's network and its `/dev/shm`: MPI launchers listen on every
//! interface, whatever they are told, and a peer that is killed leaves its segments behind.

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

/// Moves this process, which must have one thread, to a network of its own with only `lo`, under
/// the host name `localhost`. Where the system forbids that, each library's settings have to do.
pub(crate) fn own_network() -> Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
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

/// Gives this process an empty `/dev/shm` that goes when its last descendant does, and returns that
/// folder; `None` if the system forbids it, or if it would hide the programs to be run.
pub(crate) fn own_shared_memory() -> Option<&'static Path> {
    let folder = Path::new("/dev/shm");
    if env::current_exe().ok()?.starts_with(folder) {
        return None;
    }
    enter(UnshareFlags::NEWNS).ok()?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).ok()?;
    mount("tmpfs", folder, "tmpfs", MountFlags::empty(), None).ok()?;
    Some(folder)
}

/// The bytes that `lo` has carried so far.
pub(crate) fn loopback_bytes() -> Result<usize> {
    let table = fs::read_to_string("/proc/self/net/dev")?;
    let counts = table.lines().find_map(|line| line.trim_start().strip_prefix("lo:"));
    let bytes = counts.and_then(|counts| counts.split_whitespace().next());
    Ok(bytes.context("there is no loopback interface")?.parse()?)
}

/// Does `work` on no more than `cores` processors, to which the processes that it starts keep too.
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

/// Tries it in a child, since there is no way back, and some systems let a user make namespaces
/// but grant no rights in them.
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
    // SAFETY: zero is a valid `ifreq`, which is what this ioctl reads, and its name stays terminated.
    let result = unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
