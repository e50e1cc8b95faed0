//! How the ranks of a job meet, exchange mail and learn of deaths.
//!
//! Every rank calls [`Job::join`], which returns once all have come. A [`Channel`] then carries
//! one communicator's control messages. The calls are synchronous; one background thread serves
//! every rank in the process. `docs/membership.md` describes the protocol.

mod background;
mod council;
pub mod descriptors;
mod directory;
mod door;
mod error;
mod event;
mod fork;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod id;
mod job;
mod join;
mod least;

mod marker;
mod meeting;
mod message;
mod net;
mod node;
mod point;
mod register;
mod roster;
mod seal;
mod state;
mod visit;
mod welcome;
mod wire;

pub use council::{Accord, LeftOut};
pub use directory::Directory;
pub use error::Error;
pub use event::{EarlyResponder, Event, Gone, Inbox};
pub use id::{JobId, JobKey, Reach};
pub use job::{Channel, Job};
pub use join::Seat;
pub use meeting::{Meeting, Store};
pub use net::public_address;
pub use roster::Member;
pub use seal::Seal;
pub use visit::Answer;
