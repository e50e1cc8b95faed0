//! Who polls an engine, and when: the caller that [waits](wait) for it, or else the [`worker`]. An engine
//! never waits, so all of a rank's spinning and sleeping is here.

mod baton;
mod callbacks;
mod driver;
mod heirloom;
mod patience;
mod relay;
mod shared_links;
mod sleep;
mod state;
mod wait;
pub mod worker;

// The model check gives `baton` others of these names.
use std::{sync, thread};

pub use callbacks::CallbackThread;
pub use driver::Driver;
pub use shared_links::SharedLinksOwner;
pub use state::Outcome;
pub use wait::{Pending, Progress, wait, wait_for};
