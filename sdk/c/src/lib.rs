//! `libnccl.so.2`: NCCL's C API on oxccl. `include/nccl.h` states each function's contract.
//!
//! Pointers that C passes in arrive as `Option`s of references wherever they can, so that a null
//! one cannot be followed. That any other is valid is the caller's promise, as in any C library.

#![allow(non_snake_case, reason = "the functions have NCCL's names")]

#[macro_use]
mod aliases;
mod calls;
mod comm;
mod config;
mod driver;
mod ending;
mod founding;
mod gpus;
mod group;
mod handle;
mod init;
mod memory;
mod operators;
mod queries;
mod ranks;
mod result;
mod shrink;
mod unsupported;
