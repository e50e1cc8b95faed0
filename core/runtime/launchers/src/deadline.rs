//! The limit on a wait for a launcher.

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

    /// The time that is left, which is never zero, or none if there is no limit.
    pub(crate) fn left(self) -> io::Result<Option<Duration>> {
        match self.0.map(|end| end.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => Err(ErrorKind::TimedOut.into()),
            left => Ok(left),
        }
    }

    /// Repeats `attempt`, ever more slowly, until it gives a value or fails.
    pub(crate) fn retry<T>(
        self,
        mut attempt: impl FnMut() -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            thread::sleep(self.left()?.map_or(pause, |left| left.min(pause)));
            pause = (2 * pause).min(Duration::from_millis(100));
        }
    }
}

/// A socket says "would block" when its timeout runs out.
pub(crate) fn timed_out(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { error }
}
