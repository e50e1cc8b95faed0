//! The errors that end a link.

use std::fmt::Display;

use oxccl_os::Limit;

/// This rank is at a system limit. That fails the call, whereas a plugin's error falls back to
/// another transport: a network needs memory and descriptors too, and is far slower.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {limit}")]
pub struct Exhausted {
    /// What the rank could not do, as in "map 8 bytes".
    pub action: String,
    /// What it ran out of.
    pub limit: Limit,
}

/// Which side an error is on.
#[derive(Debug)]
pub enum LinkErrorKind {
    /// The link or the peer failed, for this reason.
    Link(String),
    /// This rank ran out of a resource.
    Exhausted(Exhausted),
}

/// A [`LinkErrorKind`], boxed so that the result of a link's method fits in registers.
#[derive(Debug)]
pub struct LinkError(pub Box<LinkErrorKind>);

impl LinkError {
    /// The link or the peer is at fault.
    #[cold]
    pub fn new(reason: impl Display) -> Self {
        Self(Box::new(LinkErrorKind::Link(reason.to_string())))
    }

    /// This rank could not do `action`.
    #[cold]
    pub fn exhausted(action: impl Display, limit: Limit) -> Self {
        Exhausted { action: action.to_string(), limit }.into()
    }

    /// The peer's control messages could not be used.
    pub fn bad_control_message() -> Self {
        Self::new(
            "a control message was malformed or over 64 KiB, or more than 256 were waiting. Check \
             that both ranks run the same build of oxccl",
        )
    }

    /// A frame of `len` bytes that came over `plugin` does not match its checksum.
    #[cold]
    pub(crate) fn corrupted(plugin: &str, len: usize) -> Self {
        Self::new(format!(
            "a frame of {len} bytes that the first rank received from the second was corrupted on \
             its way over {plugin}, and fails its checksum. Check the memory, adapters and cables \
             between them"
        ))
    }
}

impl From<Exhausted> for LinkError {
    fn from(exhausted: Exhausted) -> Self {
        Self(Box::new(LinkErrorKind::Exhausted(exhausted)))
    }
}
