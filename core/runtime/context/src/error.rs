//! The error of every call.

use std::fmt;

use oxccl_engine::CommError;
pub use oxccl_engine::ErrorKind;

/// What every fallible call returns.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. Its text says what happened, where, and what to try.
///
/// `Communicator::failure` says whether the communicator can still be used. After a failed call the
/// output is unspecified. An input that is not also the output is unchanged.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    text: String,
}

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, rank: None, text: text.to_string() }))
    }

    #[doc(hidden)]
    #[cold]
    pub fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }

    #[doc(hidden)]
    pub fn with_rank(mut self, rank: usize) -> Self {
        self.0.rank = Some(rank);
        self
    }

    #[doc(hidden)]
    #[cold]
    pub fn from_failure(CommError { kind, rank, text }: CommError) -> Self {
        oxccl_log::failure(&text);
        Self::new(kind, text).with_rank(rank)
    }

    /// The error of a call that the engine has failed.
    #[doc(hidden)]
    #[cold]
    #[allow(clippy::boxed_local, reason = "the box is opened off the path of good calls")]
    pub fn from_call(failure: Box<CommError>) -> Self {
        Self::from_failure(*failure)
    }

    pub(crate) fn startup(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Startup, text)
    }

    pub(crate) fn from_bootstrap(error: oxccl_bootstrap::Error) -> Self {
        let kind = match error {
            oxccl_bootstrap::Error::Lost { .. } => ErrorKind::PeerGone,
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
