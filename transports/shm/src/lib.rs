//! Shared-memory segments for oxccl.
