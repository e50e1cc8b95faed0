//! oxccl's settings: what they are called, where they come from and what they mean.
//!
//! [`Values`] holds what the user wrote, in code, the environment and NCCL's configuration files,
//! and [`Settings`] what it means. The environment is read, and never written.

#![forbid(unsafe_code)]

mod file;
mod input;
mod kinds;
mod layer;
mod table;
#[cfg(test)]
mod tests;
mod values;

pub use input::{line_value, open_file, read_file};
pub use table::Settings;
pub use values::{SettingReport, Values};

/// A warning: something that the user wrote has no effect, or is not safe. Its text says where it
/// is, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Ignored(String);

/// Something that the user wrote and that stops start-up. Its text says where it is, and what is
/// allowed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// The user's text, cut short if it would swamp a message.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
