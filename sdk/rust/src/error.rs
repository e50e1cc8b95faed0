//! The error of every call.

use std::fmt;

use oxccl_engine::{Failure, FailureKind};
use oxccl_limits::Limit;

use crate::Communicator;

/// What every fallible call returns.
pub type Result<T> = std::result::Result<T, Error>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was refused before it began. The communicator is as it was.
    InvalidArgument,
    /// The job could not be formed.
    Startup,
    /// A plugin is missing, or failed.
    Plugin,
    /// A GPU or its driver failed, or is out of memory.
    Device,
    /// A value could not be serialised or read back. The communicator is as it was.
    Value,
    /// Two ranks made different calls.
    Mismatch,
    /// A rank died, or left while it was waited for.
    PeerGone,
    /// The other ranks carry on without this one: they gave it up for dead, or shrank. Or they may
    /// be doing so, out of its reach, and its own side is too small to carry on.
    LeftOut,
    /// Start-up or a call did not finish in time.
    Timeout,
    /// Two ranks could not be linked.
    Transport,
    /// A rank aborted the communicator, or panicked.
    Aborted,
    /// A rank ran out of host memory or of file descriptors. The text names the limit.
    Exhausted,
}

/// Why a call failed. Its text says what happened, where, and what to try.
///
/// [`Communicator::failure`](crate::Communicator::failure) says whether the communicator can
/// still be used. After a failed call the output is unspecified, and an input that is
/// not also the output is as it was.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    text: String,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, rank: None, text: text.to_string() }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }

    pub(crate) fn blaming(mut self, rank: usize) -> Self {
        self.0.rank = Some(rank);
        self
    }

    #[cold]
    pub(crate) fn from_failure(Failure { kind, rank, text }: Failure) -> Self {
        let kind = match kind {
            FailureKind::Aborted => ErrorKind::Aborted,
            FailureKind::PeerGone => ErrorKind::PeerGone,
            FailureKind::LeftOut => ErrorKind::LeftOut,
            FailureKind::Mismatch => ErrorKind::Mismatch,
            FailureKind::Timeout => ErrorKind::Timeout,
            FailureKind::Transport => ErrorKind::Transport,
            FailureKind::Plugin => ErrorKind::Plugin,
            FailureKind::Exhausted => ErrorKind::Exhausted,
        };
        crate::log::failure(&text);
        Self::new(kind, text).blaming(rank)
    }

    pub(crate) fn from_meeting(error: oxccl_membership::Error) -> Self {
        let kind = match error {
            oxccl_membership::Error::Lost { .. } => ErrorKind::PeerGone,
            _ if error.is_timeout() => ErrorKind::Timeout,
            _ => ErrorKind::Startup,
        };
        let rank = error.rank().map(|rank| rank as usize);
        Self(Box::new(Details { kind, rank, text: error.to_string() }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank of the communicator that is at fault, where one is known.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

/// This is what a `main` that returns the error prints, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl Communicator {
    /// Fails the communicator on every rank, since this one has met a `limit` and its peers would
    /// wait for it. `action` ends the sentence "rank so-and-so cannot ...".
    #[cold]
    pub(crate) fn exhaust(&self, action: &str, limit: Limit) -> Error {
        let engine = &mut self.shared.driver.take().engine;
        engine.exhaust(action, limit);
        Error::from_failure(engine.report_failure().expect("the engine has just failed"))
    }
}

/// Tells the user, once, something that they did not ask to hear.
pub fn warn(text: &str) {
    crate::log::warning(None, text);
}
