//! The outcomes of choosing how to run a call.

use oxccl_abi::Protocol;

/// How a call will run.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The algorithm's index in the chooser's list.
    pub algorithm: usize,
    /// Limits the size of the frames into which links cut the messages.
    pub protocol: Protocol,
    /// See [`Facts::chunk_bytes`](oxccl_abi::Facts::chunk_bytes).
    pub chunk_bytes: usize,
    /// The algorithm's predicted time.
    pub seconds: f64,
    /// If this choice is not what the user asked for, a warning that says why.
    pub fallback: Option<String>,
}

/// Why a call has no plan.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// The algorithm's plugin failed to estimate the cost. Holds its name and the reason.
    #[error("algorithm {0} gave no cost: {1}")]
    Cost(String, String),
    /// The algorithm's plugin failed or returned an invalid plan. Holds its name and the reason.
    #[error("algorithm {0} gave no usable plan: {1}")]
    Plan(String, String),
    /// A tuner failed, or made an invalid edit. Holds its name and the reason.
    #[error("tuner {0} failed: {1}")]
    Tuner(String, String),
    /// No algorithm may run the call. The text says where, and why any algorithms were rejected.
    #[error("no loaded algorithm supports the call{0}")]
    NoAlgorithm(String),
}
