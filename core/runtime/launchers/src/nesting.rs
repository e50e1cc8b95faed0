//! Finds which of several launchers is the innermost.
//!
//! A process inherits the variables of every launcher above it. The inner launcher's processes also
//! have the outer launcher's variables, so the outer launcher's variables extend further up the
//! process tree.

use std::{env, fs, iter, os::unix::ffi::OsStrExt};

/// Counts the consecutive ancestors of this process that have the same values for `variables`.
pub(crate) fn depth(variables: &[&str]) -> usize {
    let entry = |name: &&str| Some([name.as_bytes(), b"=", env::var_os(name)?.as_bytes()].concat());
    let own: Vec<_> = variables.iter().filter_map(entry).collect();
    let has_them = |process: &u32| {
        let theirs = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        own.iter().all(|entry| theirs.split(|&byte| byte == 0).any(|their| their == entry))
    };
    let first = std::os::unix::process::parent_id();
    iter::successors(Some(first), |&process| parent_process(process)).take_while(has_them).count()
}

/// The parent of `process`, if `process` is still running.
pub fn parent_process(process: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
