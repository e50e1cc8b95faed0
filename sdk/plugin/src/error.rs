//! The error that a plugin's methods return.

use std::fmt;

/// Why a plugin's method failed, as a message for the user: what happened, and what to try.
///
/// `?` converts any standard error to this type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

/// What a plugin's methods return.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error with the message `text`.
    pub fn new(text: impl fmt::Display) -> Self {
        Self(text.to_string())
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
