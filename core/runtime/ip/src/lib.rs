//! Chooses the network interfaces ([`InterfaceChoice`]) and TCP ports ([`PortRange`]) that a job
//! may use. The control connections and the plugins that open sockets share this crate, so they
//! read the settings in the same way.

#![forbid(unsafe_code)]

mod candidates;
mod interfaces;
mod ports;

pub use candidates::{HEAD_START, MAX_ADDRESSES, STAGGER, split_off_own};
pub use interfaces::{Interface, InterfaceChoice, InterfaceError};
pub use ports::PortRange;
