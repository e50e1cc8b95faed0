//! A deadline for waiting on a launcher.

use std::{
    io::{self, ErrorKind},
    thread,
    time::{Duration, Instant},
};

#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// The time remaining, or `None` if there is no limit. Fails once the deadline has passed.
    pub(crate) fn remaining(self) -> io::Result<Option<Duration>> {
        match self.0.map(|end| end.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => Err(ErrorKind::TimedOut.into()),
            remaining => Ok(remaining),
        }
    }

    /// Repeats `attempt` with exponential backoff until it returns a value or an error.
    pub(crate) fn retry<T>(
        self,
        mut attempt: impl FnMut() -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            thread::sleep(self.remaining()?.map_or(pause, |remaining| remaining.min(pause)));
            pause = (2 * pause).min(Duration::from_millis(100));
        }
    }
}

/// Converts `WouldBlock`, which a socket returns when its timeout expires, to `TimedOut`.
pub(crate) fn timed_out(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { error }
}
