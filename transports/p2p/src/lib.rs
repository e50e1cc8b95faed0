//! Direct access to a peer's host memory for oxccl.
