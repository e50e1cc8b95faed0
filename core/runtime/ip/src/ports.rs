//! The ports on which a job may listen, from `OXCCL_PORT_RANGE`.
//!
//! ```
//! let range = oxccl_ip::PortRange::parse("50000-50002").unwrap();
//! let busy = || std::io::ErrorKind::AddrInUse.into();
//! assert_eq!(range.take(|port| if port == 50001 { Ok(port) } else { Err(busy()) })?, 50001);
//! # Ok::<(), std::io::Error>(())
//! ```

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, ErrorKind},
};

/// An inclusive range of ports. The default lets the system choose a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    /// Parses `FIRST-LAST` or a single port.
    pub fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let first = first.trim().parse().ok()?;
        let last = last.trim().parse().ok()?;
        (0 < first && first <= last).then_some(Self { first, last })
    }

    /// Calls `listen` with each port in turn until it finds a free port. The default range calls it
    /// once, with port 0.
    ///
    /// For a port other than 0, `listen` should set `SO_REUSEADDR`, so that closed connections do
    /// not exhaust the range. It must then call both `bind` and `listen`, since either call may
    /// report that the port is in use.
    pub fn take<T>(self, mut listen: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
        let Self { first, last } = self;
        if first == 0 {
            return listen(0);
        }
        // Start at a random port. Otherwise each rank would try the ports of all earlier ranks.
        let start = first + (RandomState::new().hash_one(()) % u64::from(last - first + 1)) as u16;
        for port in (start..=last).chain(first..start) {
            match listen(port) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                outcome => return outcome,
            }
        }
        let text = format!("every port in OXCCL_PORT_RANGE={first}-{last} is in use; widen it");
        Err(io::Error::new(ErrorKind::AddrInUse, text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried(range: PortRange) -> (Vec<u16>, io::Error) {
        let mut ports = Vec::new();
        let outcome = range.take::<()>(|port| {
            ports.push(port);
            Err(ErrorKind::AddrInUse.into())
        });
        ports.sort_unstable();
        (ports, outcome.unwrap_err())
    }

    #[test]
    fn every_port_is_tried_once() {
        for (text, ports) in [("7", 7..=7), (" 10 - 19 ", 10..=19), ("1-65535", 1..=65535)] {
            let (tried, error) = tried(PortRange::parse(text).unwrap());
            assert_eq!(tried, Vec::from_iter(ports));
            assert!(error.to_string().contains("OXCCL_PORT_RANGE"), "{error}");
        }
        assert_eq!(tried(PortRange::default()).0, [0]);
    }

    #[test]
    fn invalid_ranges_are_rejected() {
        for text in ["", "-", "0", "0-9", "9-8", "1-65536", "1-2-3", "-5", "a-b", "1,2"] {
            assert_eq!(PortRange::parse(text), None, "{text:?}");
        }
    }
}
