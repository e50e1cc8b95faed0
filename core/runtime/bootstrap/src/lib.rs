//! Brings the ranks of a job together, carries small control messages among them, and detects ranks
//! that have died. It is never on the data path.
//!
//! Every rank calls [`Job::join`] with a [`Rendezvous`] and its [`JoinArgs`], which returns once
//! all ranks have registered. A [`ControlChannel`] then carries one communicator's control
//! messages, and runs the agreement behind `shrink` and `grow`. The calls are synchronous, and one
//! bootstrap thread serves every rank in the process. `docs/internals/bootstrap.md` describes the
//! protocol.

mod acceptor;
mod agreement;
mod background;
pub mod descriptors;
mod directory;
mod endpoint;
mod error;
mod event;
mod exchange;
mod fork;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod id;
mod job;
mod join;

mod grow_commit;
mod id_cipher;
mod join_table;
mod liveness_socket;
mod local_socket;
mod member;
mod message;
mod net;
mod query;
mod rank_table;
mod rendezvous;
mod retries;
mod secure_stream;
mod separate_ids;
mod server;
mod state;
mod wire;
mod wrong_loopback;

pub use agreement::{Decision, LeftOut};
pub use directory::Directory;
pub use error::Error;
pub use event::{EarlyResponder, Event, EventHandler, Gone};
pub use exchange::Exchange;
pub use id::{JobId, JobKey, Reach};
pub use id_cipher::IdCipher;
pub use job::{ControlChannel, Job};
pub use join::JoinArgs;
pub use net::{ListenOptions, public_address};
pub use query::Answer;
pub use rank_table::RankInfo;
pub use rendezvous::{Rendezvous, Store};
