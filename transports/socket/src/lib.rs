//! TCP for oxccl.
