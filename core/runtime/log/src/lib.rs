//! The lines that the runtime logs.
//!
//! Each is a `tracing` event with the target `oxccl`, and also goes to
//! the log that `NCCL_DEBUG` asks for. That log cannot be a subscriber: a process has one, and it is
//! the program's to install. Log only where something is set up or goes wrong, never for each call.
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

pub use waits::{ASKED_AT_ONCE, TIME_TO_ANSWER, ranks, roll_call_lasts, warn_after};
pub use writer::{as_rank, failure, printable, start, warn, withhold_warnings};

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// The version.
    Version,
    /// What went wrong.
    Warn,
    /// What was set up and chosen.
    Info,
    /// Retries and other detail.
    Trace,
}

bitflags::bitflags! {
    /// What a line is about, under NCCL's names. Some are here only so that they can be asked for.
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
        /// Meeting, and the control connections.
        const BOOTSTRAP = 1 << 13;
        /// Registration of buffers.
        const REG = 1 << 14;
        /// Profiling.
        const PROFILE = 1 << 15;
        /// The health of ranks.
        const RAS = 1 << 16;
        /// The end of a communicator.
        const DESTROY = 1 << 17;
        /// Everything.
        const ALL = (1 << 18) - 1;
    }
}

/// One line of the log.
#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    /// The lowest level that shows it.
    pub level: Level,
    /// Any of these shows it.
    pub subsystems: Subsystems,
    /// The rank that speaks, if one does.
    pub rank: Option<usize>,
    /// What it says.
    pub text: fmt::Arguments<'a>,
}

/// Logs a line: its level, its subsystems, a rank or `None`, and a format.
#[macro_export]
macro_rules! log {
    ($level:ident, $($subsystem:ident)|+, $rank:expr, $($text:tt)+) => {
        $crate::Line {
            level: $crate::Level::$level,
            subsystems: $($crate::Subsystems::$subsystem)|+,
            rank: $rank.into(),
            text: format_args!($($text)+),
        }
        .log()
    };
}

/// Logs a warning, which is shown unasked: a rank or `None`, and a format.
#[macro_export]
macro_rules! warn {
    ($($line:tt)+) => { $crate::log!(Warn, ALL, $($line)+) };
}

/// Logs at [`Level::Info`]: subsystems, a rank or `None`, and a format.
#[macro_export]
macro_rules! info {
    ($($line:tt)+) => { $crate::log!(Info, $($line)+) };
}

/// Logs at [`Level::Trace`]: subsystems, a rank or `None`, and a format.
#[macro_export]
macro_rules! trace {
    ($($line:tt)+) => { $crate::log!(Trace, $($line)+) };
}
