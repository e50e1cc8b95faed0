//! What links promise: on rails that fail, with memory that is registered, and against corruption
//! and unauthenticated peers.

mod checksums;
mod encryption;
mod fast_paths;
mod net_log;
mod net_requests;
mod rails;
mod registrations;
mod zero_copy;
