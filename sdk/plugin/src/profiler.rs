//! The traits for profilers.

use crate::{CommunicatorInfo, Event, EventMask, Result};

/// Follows the work of a rank's communicators. Ranks may have different profilers.
pub trait Profiler: Send + Sync {
    /// Starts following a new communicator. After an error, the user gets a warning and the
    /// communicator runs without this profiler.
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Result<Box<dyn CommProfiler>>;
}

/// A profiler for one communicator, which drops it when it ends. That is the time to write results.
pub trait CommProfiler: Send {
    /// The events that it wants. It is asked once.
    fn mask(&self) -> EventMask;

    /// Receives an event. `time` is in nanoseconds since 1970, and never goes back.
    ///
    /// It runs on whichever thread is moving the communicator's data, which waits meanwhile. So it
    /// must not block, nor call oxccl. After an error, the user gets a warning and the profiler is
    /// dropped.
    fn on_event(&mut self, time: u64, event: &Event<'_>) -> Result<()>;
}
