//! Why a call failed.

use serde::{Deserialize, Serialize};

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// A rank aborted the communicator.
    Aborted,
    /// A rank died, or left while it was waited for.
    PeerGone,
    /// The other ranks gave this one up for dead.
    LeftOut,
    /// Two ranks made different calls.
    Mismatch,
    /// A call made no progress in time.
    Timeout,
    /// Two ranks could not be linked, or their link carried nonsense.
    Transport,
    /// An algorithm gave no usable plan.
    Plugin,
    /// A rank ran out of memory or descriptors.
    Exhausted,
}

/// Why a call failed. It travels to the other ranks, so its text never says "this rank".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{text}")]
pub struct Failure {
    /// What kind of thing went wrong.
    pub kind: FailureKind,
    /// The rank at fault, as far as is known.
    pub rank: usize,
    /// What happened, where, and what to try.
    pub text: String,
}

impl Failure {
    /// Cuts the text to what a letter or a notice can carry.
    pub(crate) fn abridged(mut self) -> Self {
        const LONGEST: usize = 16 << 10;
        if self.text.len() > LONGEST {
            self.text.replace_range(self.text.floor_char_boundary(LONGEST).., "...");
        }
        self
    }
}
