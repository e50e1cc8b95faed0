//! `liboxccl_mpi.so`, the MPI interposer. Preloaded into an MPI program, it *takes* the blocking
//! collectives and runs them on oxccl, and *passes* every other call to the program's MPI library.
//! `docs/mpi.md` is the user's guide, and `docs/internals/mpi.md` explains the design.
//!
//! A call enters through `exports`, and `calls` turns its arguments into an oxccl collective, with
//! what `types` knows about its datatypes. `job` finds the `backing` that holds the oxccl
//! communicator. `library` is the MPI library, which is found at run time.
//!
//! # Safety
//! Throughout this crate, an `unsafe fn` that takes a program's arguments requires them to be what
//! the MPI standard demands of that call.

mod backing;
mod backings;
mod call_log;
mod calls;
mod exports;
mod failure;
mod function;
mod job;
mod label;
mod library;
mod pool;
mod progress;
mod recovery;
mod report;
mod startup;
mod types;
