//! Has no code: its manifest asks for the features that PyO3 adds to crates which oxccl uses.
//!
//! maturin builds `oxccl-python` alone. If any dependency has other features there than in the
//! build of the command, nearly all of oxccl is compiled again. `cargo tree --format '{p} {f}'`
//! shows them for a set of packages.

#![forbid(unsafe_code)]
