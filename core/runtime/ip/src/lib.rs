//! Chooses the network interfaces ([`InterfaceChoice`]) and TCP ports ([`PortRange`]) that a job
//! may use. The control connections and the plugins that open sockets share this crate, so they
//! read the settings, try addresses and check local peers in the same way.

#![deny(unsafe_code)]

mod candidates;
mod interfaces;
#[allow(unsafe_code, reason = "no safe wrapper reports a peer in another PID namespace")]
mod peer;
mod ports;

pub use candidates::{HEAD_START, MAX_ADDRESSES, STAGGER, split_off_own};
pub use interfaces::{Interface, InterfaceChoice, InterfaceError};
pub use peer::peer_of_own_user;
pub use ports::PortRange;
