//! What links promise: on rails that fail, with memory that is registered, and against corruption
//! and strangers.

mod checksums;
mod diary;
mod loans;
mod rails;
mod registrations;
mod shortcuts;
