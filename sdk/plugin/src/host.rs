//! What a plugin may ask of the program that loaded it.

use std::net::IpAddr;

use oxccl_abi::{HostArc, LogLevel};
use oxccl_ip::PortRange;

/// A plugin's settings and log. A loaded plugin has its own copy of every global, so it asks
/// here instead of reading the environment or printing.
#[derive(Clone)]
pub struct Host(pub(crate) HostArc);

impl Host {
    /// The value of the setting `OXCCL_<name>`, if the user gave one.
    pub fn setting(&self, name: &str) -> Option<String> {
        self.0.setting(name.into()).into_option().map(Into::into)
    }

    /// The address at which the job's other ranks reach this one. It is a loopback address if
    /// the job is on one host, and the plugin should then listen on no other.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.address().into_option()?.parse().ok()
    }

    /// The ports on which the plugin may listen, as `OXCCL_PORT_RANGE` has them.
    pub fn ports(&self) -> PortRange {
        self.setting("PORT_RANGE").and_then(|text| PortRange::parse(&text)).unwrap_or_default()
    }

    /// Writes a line to the host's log.
    pub fn log(&self, level: LogLevel, text: &str) {
        self.0.log(level, text.into());
    }
}
