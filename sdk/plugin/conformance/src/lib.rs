//! Checks that a plugin keeps the rules of its traits. Authors reach this crate as
//! `oxccl_sdk::check`, and users as `oxccl plugin check`.
//!
//! Each rule runs in one or two new processes, so that a plugin that hangs or crashes breaks a
//! rule and harms nothing else. Those processes are the calling program, or test, started again:
//! it must come to the same [`Check`], and so can run only one.

mod algorithm;
mod check;
mod device;
mod host;
mod leaks;
mod memory;
mod net;
mod options;
mod pattern;
mod probe;
mod report;
mod rule;
mod rules;
mod supervisor;
mod talk;

pub use check::Check;
pub use options::Options;
pub use report::{Finding, Report, Verdict};
