//! What links promise: on rails that fail, with memory that is registered, and against corruption
//! and strangers.

mod checksums;
#[path = "../common/mod.rs"]
mod common;
mod diary;
mod loans;
mod rails;
mod registrations;
mod shortcuts;
#[path = "../support/mod.rs"]
#[allow(dead_code, reason = "other test programs use the rest")]
mod support;
