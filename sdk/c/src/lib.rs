//! `libnccl.so.2`: NCCL's C API, implemented on the `oxccl` crate. `include/nccl.h` states each
//! function's contract. The package in `rccl` builds the same source as `librccl.so.1`, with
//! `cfg(rccl)`.
//!
//! An `ncclComm_t` is a `CommHandle` to a `Comm`. The `Backends` of a `Comm` send each call to the
//! host or the GPU, depending on where its buffers are. Errors are `ApiError`s, which become a
//! result code and the text of `ncclGetLastError`.
//!
//! Wherever possible, pointer arguments are declared as `Option`s of references, so that a null
//! pointer cannot be followed. The caller guarantees that any other pointer is valid, as in any C
//! library.

#![allow(non_snake_case, reason = "the functions have NCCL's names")]

#[macro_use]
mod aliases;
mod backends;
mod binding;
mod call_config;
mod calls;
mod comm;
mod comm_init;
mod config;
mod destroy;
mod driver;
mod encryption;
mod events;
mod gpus;
mod group;
mod grow;
mod handle;
mod init;
mod memory;
mod operators;
mod properties;
mod queries;
#[cfg(rccl)]
mod rccl;
mod registered;
mod result;
mod shrink;
mod suspend;
mod task;
mod unique_id;
mod unsupported;
mod versioned;
