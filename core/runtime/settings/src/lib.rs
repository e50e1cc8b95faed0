//! Reads and validates oxccl's settings.
//!
//! [`Values`] holds the raw text from code, the environment and NCCL's configuration files, in that
//! order of priority. [`Settings`] holds the parsed result. This crate reads the environment and
//! never writes it.

#![forbid(unsafe_code)]

mod file;
mod input;
mod layer;
mod table;
#[cfg(test)]
mod tests;
mod types;
mod values;

pub use input::{line_value, open_file, read_file};
pub use table::Settings;
pub use values::{SettingReport, Values};

/// A setting has no effect or is unsafe. The message says where it was set, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingWarning(String);

/// An invalid setting that stops start-up. The message says where it was set, and what is allowed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingError(String);

/// Truncates user text so that it cannot dominate a message.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
