//! The conformance kit: checks that a plugin follows the rules of its traits. Authors use it as
//! `oxccl_sdk::check`, and users as `oxccl plugin check`. A [`Check`] runs the rules, and produces
//! a [`Report`].
//!
//! Each rule runs in one or two new processes, so a plugin that hangs or crashes fails that rule
//! and harms nothing else. Those processes are the calling program or test, started again. It must
//! reach the same [`Check`], so it can run only one check.

mod algorithm;
mod check;
mod communicator;
mod device;
mod host;
mod leaks;
mod memory;
mod net;
mod options;
mod pattern;
mod profiler;
mod protocol;
mod report;
mod rule;
mod rules;
mod supervisor;
mod tuner;
mod worker;

pub use check::Check;
pub use options::Options;
pub use report::{Finding, Report, Verdict};
