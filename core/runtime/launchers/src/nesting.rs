//! Tells which of several launchers is the innermost.
//!
//! A process inherits the variables of every launcher above it. An outer launcher's are also in
//! the processes of the inner one, so they reach further up the tree of processes.

use std::{env, fs, iter, os::unix::ffi::OsStrExt};

/// How many of this process's ancestors in a row have the same values of `marks` as it has.
pub(crate) fn depth(marks: &[&str]) -> usize {
    let entry = |name: &&str| Some([name.as_bytes(), b"=", env::var_os(name)?.as_bytes()].concat());
    let own: Vec<_> = marks.iter().filter_map(entry).collect();
    let has_them = |process: &u32| {
        let theirs = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        own.iter().all(|entry| theirs.split(|&byte| byte == 0).any(|their| their == entry))
    };
    let first = std::os::unix::process::parent_id();
    iter::successors(Some(first), |&process| parent_process(process)).take_while(has_them).count()
}

/// The parent of a process, if it still runs.
pub fn parent_process(process: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
