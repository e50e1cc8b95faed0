//! Repeats a change of a queue pair's state that has timed out, without sleeping.
//!
//! On RoCE the kernel resolves the peer's Ethernet address in that call, which times out when a
//! large job starts all at once.

use std::{
    io,
    time::{Duration, Instant},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RetryOptions {
    pub(crate) count: u32,
    /// The nth retry waits n times as long as this.
    pub(crate) pause: Duration,
    /// Whether every error is retried, and not only a timeout.
    pub(crate) any_error: bool,
}

/// The retries of one call.
#[derive(Debug, Default)]
pub(crate) struct Retries {
    failures: u32,
    next: Option<Instant>,
}

impl Retries {
    /// Makes `call` if it is due, and returns whether it has succeeded. `now` reads the clock.
    pub(crate) fn attempt(
        &mut self,
        options: RetryOptions,
        now: impl Fn() -> Instant,
        call: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<bool> {
        if self.next.is_some_and(|next| now() < next) {
            return Ok(false);
        }
        let Err(error) = call() else {
            *self = Self::default();
            return Ok(true);
        };
        let is_retried = options.any_error || error.raw_os_error() == Some(libc::ETIMEDOUT);
        if !is_retried || self.failures == options.count {
            return Err(error);
        }
        self.failures += 1;
        self.next = Some(now() + options.pause * self.failures);
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPTIONS: RetryOptions =
        RetryOptions { count: 3, pause: Duration::from_millis(100), any_error: false };

    /// Polls each millisecond, with a call that fails so many times. Returns the time of each call,
    /// and whether the last succeeded.
    fn calls(options: RetryOptions, code: i32, failures: usize) -> (Vec<u64>, bool) {
        let start = Instant::now();
        let mut retries = Retries::default();
        let mut times = Vec::new();
        for time in 0.. {
            let call = || {
                times.push(time);
                if times.len() > failures {
                    Ok(())
                } else {
                    Err(io::Error::from_raw_os_error(code))
                }
            };
            match retries.attempt(options, || start + Duration::from_millis(time), call) {
                Ok(false) => {}
                outcome => return (times, outcome.is_ok()),
            }
        }
        unreachable!()
    }

    #[test]
    fn a_timeout_is_retried_after_longer_and_longer_pauses() {
        assert_eq!(calls(OPTIONS, libc::ETIMEDOUT, 2), (vec![0, 100, 300], true));
        assert_eq!(calls(OPTIONS, libc::ETIMEDOUT, 9), (vec![0, 100, 300, 600], false));
    }

    #[test]
    fn another_error_is_retried_only_on_request() {
        assert_eq!(calls(OPTIONS, libc::EINVAL, 1), (vec![0], false));
        let any_error = RetryOptions { any_error: true, ..OPTIONS };
        assert_eq!(calls(any_error, libc::EINVAL, 1), (vec![0, 100], true));
    }
}
