//! [`RequestId`], the handle of a submitted call.

/// Identifies a submitted call until its outcome is collected, which must be done only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub(crate) RequestKind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestKind {
    Collective(u64),
    Transfer {
        slot: usize,
        link: usize,
    },
    /// A transfer that was split into pieces, by its number.
    Pieces(u64),
    /// The communicator had already failed.
    AlreadyFailed,
}
