//! The interfaces and ports that a job may use. The control connections and the plugins that open
//! sockets read the same settings, so both go by this crate.

#![forbid(unsafe_code)]

mod interfaces;
mod ports;

pub use interfaces::{Interface, InterfaceChoice, InterfaceError};
pub use ports::PortRange;
