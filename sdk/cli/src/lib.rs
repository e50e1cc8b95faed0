//! The oxccl command.
