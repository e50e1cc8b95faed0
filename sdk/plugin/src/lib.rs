//! Everything an oxccl plugin imports.
