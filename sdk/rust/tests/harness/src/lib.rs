//! Runs tests as the ranks of a job: on threads, in processes, or on hosts made of namespaces.
//!
//! The test programs share this as a library, so that it is compiled once. [`suite`] calls every
//! collective on every type, which is slow to compile.

#![allow(missing_docs, reason = "only tests use this")]

pub mod cast;
pub mod cluster;
pub mod common;
pub mod exact;
pub mod port;
pub mod suite;
pub mod support;
