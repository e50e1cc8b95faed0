//! Chooses a port's source GID.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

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

    /// On InfiniBand, the floating LID (FLID) by which other subnets reach the port, or 0.
    pub(crate) fn flid(&self) -> u16 {
        self.address.segments()[2]
    }

    /// On InfiniBand, the subnet's prefix without the FLID, which differs within a subnet.
    pub(crate) fn subnet(&self) -> [u16; 3] {
        let [first, second, _, last, ..] = self.address.segments();
        [first, second, last]
    }

    /// Of the RoCE entries that pass `filter`, the entry most likely to reach any peer. RoCE v2
    /// crosses routers unless its address is link-local, and most fabrics use IPv4.
    pub(crate) fn choose(table: &[Self], filter: &GidFilter) -> Result<Self> {
        let allowed = table.iter().filter(|gid| filter.admits(gid));
        let best = allowed.min_by_key(|gid| (!gid.is_roce_v2, gid.is_link_local(), !gid.is_ipv4()));
        best.copied().ok_or_else(|| match Vec::from_iter(table.iter().map(Self::to_string)) {
            all if all.is_empty() => Error::new("it has no GID: give its interface an IP address"),
            all => Error::new(format!("{filter}, but it has only {}", all.join(", "))),
        })
    }

    /// The InfiniBand entry at `flid_index` if it has a FLID, and otherwise the first entry.
    pub(crate) fn choose_on_infiniband(table: &[Self], flid_index: u8) -> Result<Self> {
        let routable = table.iter().find(|gid| gid.index == flid_index && gid.flid() != 0);
        routable.or(table.first()).copied().ok_or_else(|| Error::new("it has no GID"))
    }
}

/// The IP addresses that share a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AddressRange {
    address: IpAddr,
    prefix_bits: u32,
}

impl AddressRange {
    /// Parses CIDR notation.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (address, bits) = text.split_once('/')?;
        let range = Self { address: address.parse().ok()?, prefix_bits: bits.parse().ok()? };
        (range.prefix_bits <= if range.address.is_ipv4() { 32 } else { 128 }).then_some(range)
    }

    fn contains(&self, address: IpAddr) -> bool {
        let common_bits = match (self.address, address) {
            (IpAddr::V4(own), IpAddr::V4(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(own), IpAddr::V6(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        common_bits >= self.prefix_bits
    }
}

/// The user's settings that choose among a RoCE port's GIDs. An index overrides the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GidFilter {
    pub(crate) index: Option<u8>,
    pub(crate) is_ipv4: Option<bool>,
    pub(crate) range: Option<AddressRange>,
    pub(crate) is_roce_v2: Option<bool>,
}

impl GidFilter {
    fn admits(&self, gid: &Gid) -> bool {
        if let Some(index) = self.index {
            return gid.index == index;
        }
        self.is_ipv4.is_none_or(|is_ipv4| is_ipv4 == gid.is_ipv4())
            && self.range.is_none_or(|range| range.contains(gid.address.to_canonical()))
            && self.is_roce_v2.is_none_or(|is_v2| is_v2 == gid.is_roce_v2)
    }
}

impl fmt::Display for GidFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(index) = self.index {
            return write!(f, "IB_GID_INDEX is {index}");
        }
        let family = |is_ipv4| if is_ipv4 { "AF_INET" } else { "AF_INET6" };
        let settings = [
            self.is_ipv4.map(|is_ipv4| format!("IB_ADDR_FAMILY is {}", family(is_ipv4))),
            self.range.map(|it| format!("IB_ADDR_RANGE is {}/{}", it.address, it.prefix_bits)),
            self.is_roce_v2.map(|is_v2| format!("IB_ROCE_VERSION_NUM is {}", 1 + u8::from(is_v2))),
        ];
        f.write_str(&Vec::from_iter(settings.into_iter().flatten()).join(" and "))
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
            assert_eq!(Gid::choose(&table, &GidFilter::default()).unwrap().index, expected);
            table.retain(|gid| gid.index != expected);
        }
        assert!(
            Gid::choose(&table, &GidFilter::default())
                .unwrap_err()
                .to_string()
                .contains("IP address")
        );
    }

    #[test]
    fn family_range_and_version_narrow_the_choice() {
        let table = table(&[
            ("fe80::1", 2),
            ("::ffff:192.0.2.1", 1),
            ("::ffff:192.0.2.1", 2),
            ("::ffff:198.51.100.129", 1),
            ("::ffff:198.51.100.129", 2),
            ("2001:db8::1", 2),
            ("2001:db8:1::1", 2),
        ]);
        let choose = |is_ipv4, range, is_roce_v2| {
            let filter =
                GidFilter { index: None, is_ipv4, range: AddressRange::parse(range), is_roce_v2 };
            Gid::choose(&table, &filter).map(|gid| gid.index)
        };
        assert_eq!(choose(Some(false), "", None), Ok(5));
        assert_eq!(choose(None, "", Some(false)), Ok(1));
        assert_eq!(choose(None, "198.51.100.128/25", None), Ok(4));
        assert_eq!(choose(Some(true), "198.51.0.0/16", Some(false)), Ok(3));
        assert_eq!(choose(None, "2001:db8:1::/48", None), Ok(6));
        assert_eq!(choose(None, "0.0.0.0/0", None), Ok(2));
        let error = choose(Some(true), "198.51.100.0/25", None).unwrap_err().to_string();
        let start =
            "IB_ADDR_FAMILY is AF_INET and IB_ADDR_RANGE is 198.51.100.0/25, but it has only";
        assert!(error.starts_with(start), "{error}");
    }

    #[test]
    fn infiniband_takes_the_second_entry_only_if_it_has_a_flid() {
        for (second, expected) in [("fec0:0:12:3::1", 1), ("fec0:0:0:3::2", 0)] {
            let table = table(&[("fec0:0:0:3::1", 1), (second, 1)]);
            assert_eq!(Gid::choose_on_infiniband(&table, 1).unwrap().index, expected);
        }
    }

    #[test]
    fn the_users_index_stands_or_the_table_is_shown() {
        let table = table(&[("fe80::1", 1), ("::ffff:192.0.2.1", 2)]);
        let at =
            |index| GidFilter { index: Some(index), is_ipv4: Some(true), ..Default::default() };
        assert_eq!(Gid::choose(&table, &at(0)), Ok(table[0]));
        assert_eq!(
            Gid::choose(&table, &at(3)).unwrap_err().to_string(),
            "IB_GID_INDEX is 3, but it has only GID 0 = fe80::1 (RoCE v1), \
             GID 1 = 192.0.2.1 (RoCE v2)"
        );
    }
}
