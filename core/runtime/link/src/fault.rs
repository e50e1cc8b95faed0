//! Why a link can go no further.

use std::fmt::Display;

use oxccl_os::Limit;

/// This rank is at a limit of the system's. That fails the call, where a plugin's error leads to
/// another transport: a network needs memory and descriptors too, and is far slower.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {limit}")]
pub struct Exhausted {
    /// What the rank could not do, as in "map 8 bytes".
    pub action: String,
    /// What it ran out of.
    pub limit: Limit,
}

/// Whose fault it is.
#[derive(Debug)]
pub enum Cause {
    /// The link's or the peer's, for this reason.
    Link(String),
    /// This rank's.
    Exhausted(Exhausted),
}

/// A [`Cause`], boxed so that the result of a link's method fits in registers.
#[derive(Debug)]
pub struct Fault(pub Box<Cause>);

impl Fault {
    /// The link or the peer is at fault.
    #[cold]
    pub fn new(reason: impl Display) -> Self {
        Self(Box::new(Cause::Link(reason.to_string())))
    }

    /// This rank could not do `action`.
    #[cold]
    pub fn exhausted(action: impl Display, limit: Limit) -> Self {
        Exhausted { action: action.to_string(), limit }.into()
    }

    /// The peer's letters could not be used.
    pub fn unreadable_letters() -> Self {
        Self::new("letters came unreadable, too long or too many")
    }

    /// A frame of `len` bytes that came over `plugin` does not match its checksum.
    #[cold]
    pub(crate) fn corrupted(plugin: &str, len: usize) -> Self {
        Self::new(format!(
            "a frame of {len} bytes was corrupted on its way over {plugin} to the first of them, \
             and fails its checksum. Check the memory, adapters and cables between them"
        ))
    }
}

impl From<Exhausted> for Fault {
    fn from(exhausted: Exhausted) -> Self {
        Self(Box::new(Cause::Exhausted(exhausted)))
    }
}
