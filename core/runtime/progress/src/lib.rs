//! Decides which thread polls an engine, and when. An engine never blocks, so all of a rank's
//! spinning and sleeping is in this crate.
//!
//! A [`SharedEngine`] is an engine behind a lock. A blocking call polls it on the caller's thread,
//! in [`SharedEngine::run`] or [`wait`]. When there is work and no caller, the process's one
//! [`progress_thread`] polls it instead.

mod backoff;
mod blocking;
mod callbacks;
mod doorbell_watcher;
mod fork_guard;
pub mod progress_thread;
mod shared_engine;
mod shared_links;
mod sleep;
mod spin_lock;
mod state;
mod wait;

// The model check gives `spin_lock` its own versions of these.
use std::{sync, thread};

pub use backoff::{Backoff, CpuSupply};
pub use blocking::block_with_progress;
pub use callbacks::CallbackThread;
pub use shared_engine::SharedEngine;
pub use shared_links::SharedLinksOwner;
pub use state::CallResult;
pub use wait::{PendingCall, ProgressHook, wait, wait_for};
