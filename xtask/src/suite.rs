//! What a test suite declares.

use anyhow::Result;

use crate::{requirements::Requirement, workspace::Workspace};

/// Tests that plain `cargo xtask test` leaves out. Their targets are declared with `test = false`.
pub(crate) struct Suite {
    pub(crate) name: &'static str,
    /// What it tests and why it is left out, to follow its name and a colon.
    pub(crate) about: &'static str,
    pub(crate) requirements: &'static [Requirement],
    pub(crate) when: RunPolicy,
    /// Runs it, once its needs are met and the plugins are built.
    pub(crate) run: fn(&Workspace) -> Result<()>,
}

/// When `test --changed` runs a suite.
pub(crate) enum RunPolicy {
    Always,
    /// Unless the suite has passed on this machine with the same files at these git pathspecs.
    /// They name what only this suite tests. Code that the other tests cover stays out of them.
    Changed(&'static [&'static str]),
}
