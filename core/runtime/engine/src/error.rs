//! Why a call failed.

use serde::{Deserialize, Serialize};

/// What kind of thing went wrong.
// Users may store a kind by its position, so a new kind goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The other ranks continue without this rank: they declared it dead, or shrank without it. Or
    /// they may be doing so across a partition, and this rank's side is too small to continue.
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

/// Why a call failed. It travels to the other ranks, so its text never says "this rank".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{text}")]
pub struct CommError {
    /// What kind of thing went wrong.
    pub kind: ErrorKind,
    /// The rank at fault, as far as is known.
    pub rank: usize,
    /// What happened, where, and what to try.
    pub text: String,
}

impl CommError {
    /// Truncates the text to what a control message can carry.
    pub(crate) fn truncated(mut self) -> Self {
        const MAX_BYTES: usize = 16 << 10;
        if self.text.len() > MAX_BYTES {
            self.text.replace_range(self.text.floor_char_boundary(MAX_BYTES).., "...");
        }
        self
    }
}
