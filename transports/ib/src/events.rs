//! What an adapter's asynchronous events say about it and its ports.

use oxccl_sdk::{Error, Result};

/// An event of the whole adapter, or of one of its ports.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AdapterEvent {
    Fatal,
    PortDown(u8),
    PortActive(u8),
}

/// The state that the events so far have left an adapter in.
#[derive(Debug, Default)]
pub(crate) struct AdapterHealth {
    has_failed: bool,
    down_ports: Vec<u8>,
}

impl AdapterHealth {
    pub(crate) fn record(&mut self, event: AdapterEvent) {
        match event {
            AdapterEvent::Fatal => self.has_failed = true,
            AdapterEvent::PortDown(port) => self.down_ports.push(port),
            AdapterEvent::PortActive(port) => self.down_ports.retain(|&down| down != port),
        }
    }

    /// Fails unless `port` can carry traffic. A port that went down and came back can.
    pub(crate) fn check(&self, port: u8) -> Result<()> {
        if self.has_failed {
            return Err(Error::new(
                "the adapter reported a fatal error, or was removed. Check this host's kernel log",
            ));
        }
        if self.down_ports.contains(&port) {
            return Err(Error::new(
                "this host's port went down. Check its cable and its switch (`rdma link`)",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_down_until_it_is_active_and_an_adapter_fails_for_good() {
        let mut health = AdapterHealth::default();
        health.record(AdapterEvent::PortDown(2));
        assert!(health.check(1).is_ok());
        assert!(health.check(2).unwrap_err().to_string().contains("port went down"));
        health.record(AdapterEvent::PortActive(2));
        assert!(health.check(2).is_ok());
        health.record(AdapterEvent::Fatal);
        health.record(AdapterEvent::PortActive(1));
        assert!(health.check(1).unwrap_err().to_string().contains("fatal error"));
    }
}
