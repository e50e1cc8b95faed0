//! The services that the runtime offers to a plugin.

use std::net::IpAddr;

use oxccl_abi::{HostArc, LogLevel};
use oxccl_ip::PortRange;

/// Gives a plugin its settings and its log. A loaded plugin has its own copy of every global
/// variable, so it should use these methods instead of reading the environment or printing.
#[derive(Clone)]
pub struct Host(pub(crate) HostArc);

impl Host {
    /// The value of the setting `OXCCL_<name>`, if the user set it.
    pub fn setting(&self, name: &str) -> Option<String> {
        self.0.setting(name.into()).into_option().map(Into::into)
    }

    /// The address at which the job's other ranks reach this rank. If the job is on one host, this
    /// is a loopback address, and the plugin should listen on no other address.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.address().into_option()?.parse().ok()
    }

    /// The ports on which the plugin may listen, from `OXCCL_PORT_RANGE`.
    pub fn ports(&self) -> PortRange {
        self.setting("PORT_RANGE").and_then(|text| PortRange::parse(&text)).unwrap_or_default()
    }

    /// Writes a line to the runtime's log.
    pub fn log(&self, level: LogLevel, text: &str) {
        self.0.log(level, text.into());
    }
}
