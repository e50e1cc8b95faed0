//! Jobs on loopback, from start-up to the loss of a rank.

mod channels;
#[path = "../common/mod.rs"]
mod common;
mod deaths;
mod rendezvous;
mod unauthenticated;
