//! Logging for the runtime, through the macros [`warn!`], [`info!`] and [`trace!`].
//!
//! Each [`Record`] becomes a `tracing` event with the target `oxccl`. The record also goes to the
//! log that `NCCL_DEBUG` turns on, filtered by [`Level`] and [`Subsystems`]. That log is not a
//! `tracing` subscriber, because a process has only one subscriber and the application installs it.
//!
//! Log during setup and on errors. Never log once per collective call.
//!
//! ```
//! let (rank, peer) = (0, 1);
//! oxccl_log::info!(INIT | NET, rank, "linked to rank {peer}");
//! oxccl_log::trace!(BOOTSTRAP, None, "a line that belongs to no rank");
//! ```

#![forbid(unsafe_code)]

mod waits;
mod writer;

use std::fmt;

pub use waits::{MAX_CONCURRENT_QUERIES, QUERY_TIMEOUT, ranks, status_query_duration, warn_after};
pub use writer::{as_rank, failure, printable, start, warn, withhold_warnings};

/// How much is logged. Each level includes the levels before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Only the library's version.
    Version,
    /// Warnings and errors.
    Warn,
    /// Setup steps and choices.
    Info,
    /// Retries and other detail.
    Trace,
}

bitflags::bitflags! {
    /// The topic of a record, under NCCL's names. Some subsystems log nothing, and exist so that
    /// `NCCL_DEBUG_SUBSYS` accepts every NCCL name.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Subsystems: u32 {
        /// Start-up, plugins and links.
        const INIT = 1;
        /// Collectives.
        const COLL = 1 << 1;
        /// Peer access.
        const P2P = 1 << 2;
        /// Shared memory.
        const SHM = 1 << 3;
        /// Networks.
        const NET = 1 << 4;
        /// Topology.
        const GRAPH = 1 << 5;
        /// The choice of algorithm.
        const TUNING = 1 << 6;
        /// Settings.
        const ENV = 1 << 7;
        /// Device memory.
        const ALLOC = 1 << 8;
        /// Host memory.
        const ALLOC_HOST = 1 << 9;
        /// Calls of the API.
        const CALL = 1 << 10;
        /// The network proxy.
        const PROXY = 1 << 11;
        /// Reduction in switches.
        const NVLS = 1 << 12;
        /// The rendezvous and the control connections.
        const BOOTSTRAP = 1 << 13;
        /// Registration of buffers.
        const REG = 1 << 14;
        /// Profiling.
        const PROFILE = 1 << 15;
        /// The health of ranks.
        const RAS = 1 << 16;
        /// Destroying a communicator.
        const DESTROY = 1 << 17;
        /// Everything.
        const ALL = (1 << 18) - 1;
    }
}

/// One log message.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The lowest log level that shows the record.
    pub level: Level,
    /// The record is shown if any of these subsystems is enabled.
    pub subsystems: Subsystems,
    /// The rank that logs the record, if known.
    pub rank: Option<usize>,
    /// The message.
    pub text: fmt::Arguments<'a>,
}

/// Logs a message. Takes a level, subsystems, a rank or `None`, and format arguments.
#[macro_export]
macro_rules! log {
    ($level:ident, $($subsystem:ident)|+, $rank:expr, $($text:tt)+) => {
        $crate::Record {
            level: $crate::Level::$level,
            subsystems: $($crate::Subsystems::$subsystem)|+,
            rank: $rank.into(),
            text: format_args!($($text)+),
        }
        .log()
    };
}

/// Logs a warning, which is shown even without `NCCL_DEBUG`. Takes a rank or `None`, and format
/// arguments.
#[macro_export]
macro_rules! warn {
    ($($line:tt)+) => { $crate::log!(Warn, ALL, $($line)+) };
}

/// Logs at [`Level::Info`]. Takes subsystems, a rank or `None`, and format arguments.
#[macro_export]
macro_rules! info {
    ($($line:tt)+) => { $crate::log!(Info, $($line)+) };
}

/// Logs at [`Level::Trace`]. Takes subsystems, a rank or `None`, and format arguments.
#[macro_export]
macro_rules! trace {
    ($($line:tt)+) => { $crate::log!(Trace, $($line)+) };
}
