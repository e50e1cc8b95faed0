//! Programs that show oxccl in use.
