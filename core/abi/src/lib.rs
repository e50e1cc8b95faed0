//! The stable interface between oxccl and its plugins.

mod values;

pub use values::*;
