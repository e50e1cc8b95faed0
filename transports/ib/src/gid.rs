//! Chooses a port's source GID.

use std::{fmt, net::Ipv6Addr};

use oxccl_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

/// An entry of a port's GID table that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gid {
    pub(crate) index: u8,
    pub(crate) address: Ipv6Addr,
    pub(crate) is_roce_v2: bool,
}

impl Gid {
    pub(crate) fn is_ipv4(&self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }

    fn is_link_local(&self) -> bool {
        let ipv4 = self.address.to_ipv4_mapped();
        ipv4.map_or(self.address.is_unicast_link_local(), |address| address.is_link_local())
    }

    /// The entry that the user requested, or else the entry most likely to reach any peer. RoCE v2
    /// crosses routers unless its address is link-local, and most fabrics use IPv4.
    pub(crate) fn choose(table: &[Self], requested: Option<u8>) -> Result<Self> {
        let allowed = table.iter().filter(|gid| requested.is_none_or(|index| gid.index == index));
        let best = allowed.min_by_key(|gid| (!gid.is_roce_v2, gid.is_link_local(), !gid.is_ipv4()));
        best.copied().ok_or_else(|| match requested {
            Some(index) if !table.is_empty() => {
                let all: Vec<_> = table.iter().map(Self::to_string).collect();
                Error::new(format!("IB_GID_INDEX is {index}, but it has only {}", all.join(", ")))
            }
            _ => Error::new("it has no GID: give its interface an IP address"),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = if self.is_roce_v2 { 2 } else { 1 };
        write!(f, "GID {} = {} (RoCE v{version})", self.index, self.address.to_canonical())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(entries: &[(&str, u8)]) -> Vec<Gid> {
        let gid = |(index, &(address, version)): (u8, &(&str, u8))| Gid {
            index,
            address: address.parse().unwrap(),
            is_roce_v2: version == 2,
        };
        (0..).zip(entries).map(gid).collect()
    }

    #[test]
    fn version_2_then_routable_then_ipv4_then_the_first() {
        let mut table = table(&[
            ("fe80::1", 1),
            ("fe80::1", 2),
            ("::ffff:169.254.0.7", 2),
            ("2001:db8::1", 2),
            ("::ffff:192.0.2.1", 1),
            ("::ffff:192.0.2.1", 2),
            ("::ffff:192.0.2.2", 2),
        ]);
        for expected in [5, 6, 3, 2, 1, 4, 0] {
            assert_eq!(Gid::choose(&table, None).unwrap().index, expected);
            table.retain(|gid| gid.index != expected);
        }
        assert!(Gid::choose(&table, None).unwrap_err().to_string().contains("IP address"));
    }

    #[test]
    fn the_users_index_stands_or_the_table_is_shown() {
        let table = table(&[("fe80::1", 1), ("::ffff:192.0.2.1", 2)]);
        assert_eq!(Gid::choose(&table, Some(0)), Ok(table[0]));
        assert_eq!(
            Gid::choose(&table, Some(3)).unwrap_err().to_string(),
            "IB_GID_INDEX is 3, but it has only GID 0 = fe80::1 (RoCE v1), \
             GID 1 = 192.0.2.1 (RoCE v2)"
        );
    }
}
