//! Builds, tests and measures oxccl.
