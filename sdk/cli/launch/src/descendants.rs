//! Finds and signals all descendants of this process.
//!
//! The launcher is a subreaper, so this includes processes that left their group or session, or
//! whose parent has exited.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

/// How long to keep killing. A process that changed its user, or is stuck in the kernel, never
/// exits.
const KILL_LIMIT: Duration = Duration::from_secs(5);

/// Makes this process a subreaper: the new parent of every orphaned descendant.
pub(crate) fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Signals every descendant once, or only `children` if `/proc` cannot list descendants.
pub(crate) fn signal_all(children: &[Pid], signal: Signal) {
    for pid in descendants().unwrap_or_else(|| children.to_vec()) {
        // Ignore errors: the process may have exited since it was listed.
        let _ = kill_process(pid, signal);
    }
}

/// Kills and reaps every descendant, including those that are forked meanwhile.
pub(crate) fn kill_all(children: &[Pid]) {
    let deadline = Instant::now() + KILL_LIMIT;
    signal_all(children, Signal::KILL);
    while let Ok(reaped) = wait(WaitOptions::NOHANG)
        && Instant::now() < deadline
    {
        if reaped.is_none() {
            signal_all(&[], Signal::KILL);
            thread::sleep(Duration::from_millis(5));
        }
    }
}

fn descendants() -> Option<Vec<Pid>> {
    let own = getpid().as_raw_pid();
    // If `/proc` belongs to another PID namespace, its ids would name unrelated processes here.
    if fs::read_link("/proc/self").ok()?.to_str()?.parse() != Ok(own) {
        return None;
    }
    let mut children = HashMap::<i32, Vec<i32>>::new();
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent_in(&stat)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = Vec::new();
    let mut parents = vec![own];
    while let Some(parent) = parents.pop() {
        let below = children.remove(&parent).unwrap_or_default();
        found.extend(below.iter().copied().filter_map(Pid::from_raw));
        parents.extend(below);
    }
    Some(found)
}

/// Parses the parent from `pid (name) state parent ...`, where the name may hold any bytes.
fn parent_in(stat: &[u8]) -> Option<i32> {
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_whitespace().nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_name_cannot_imitate_later_fields() {
        assert_eq!(super::parent_in(b"71 (a) S 1 \xff) R 42 71 71 0"), Some(42));
    }
}
