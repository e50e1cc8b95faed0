//! Chooses interfaces by `SOCKET_IFNAME` and `SOCKET_FAMILY`.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr},
};

use crate::MAX_ADDRESSES;

/// Why no interface could be chosen.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InterfaceError {
    /// `SOCKET_FAMILY` has this invalid value.
    #[error("SOCKET_FAMILY is {0:?}, and must be AF_INET or AF_INET6")]
    Family(String),
    /// No interface matches. Holds the condition, and a list of the available interfaces.
    #[error("no running interface {0}; the running interfaces are: {1}")]
    NoMatch(String, String),
}

type Result<T> = std::result::Result<T, InterfaceError>;

/// One address of an interface that is running.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub address: IpAddr,
    /// How many leading bits all the addresses of its subnet share.
    prefix: u8,
}

impl Interface {
    /// Lists this host's interfaces. The list is empty in a sandbox that forbids listing, where TCP
    /// can still work.
    pub fn all() -> Vec<Self> {
        let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let usable = all.filter(|i| i.is_oper_up() && !(i.ip().is_ipv6() && i.is_link_local()));
        let prefix = |i: &if_addrs::Interface| match &i.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        usable.map(|i| Self { address: i.ip(), prefix: prefix(&i), name: i.name }).collect()
    }

    /// Whether `other` is in this address's subnet.
    pub fn is_on_subnet_of(&self, other: IpAddr) -> bool {
        let shared_bits = match (self.address, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix.into()
    }

    /// Whether the name is that of IP over InfiniBand, which NCCL prefers to any other interface.
    fn is_infiniband(&self) -> bool {
        self.name.starts_with("ib")
    }

    /// Whether the name is that of a bridge or a cable to this host's containers or guests.
    fn is_for_guests(&self) -> bool {
        const NAMES: [&str; 9] =
            ["docker", "virbr", "br-", "podman", "cni", "lxcbr", "lxdbr", "veth", "cali"];
        NAMES.iter().any(|name| self.name.starts_with(name))
    }
}

/// Whether `name` matches a pattern `[^][=]a,b`. `^` excludes the list, and `=` compares whole
/// names instead of prefixes. As in NCCL, an entry ends at a colon, and an empty list matches every
/// name.
fn matches(pattern: &str, name: &str) -> bool {
    let (excludes, list) = pattern.strip_prefix('^').map_or((false, pattern), |l| (true, l));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |l| (true, l));
    let entries = list.split(',').filter_map(|entry| entry.split(':').next()).map(str::trim);
    let mut entries = entries.filter(|entry| !entry.is_empty()).peekable();
    let is_listed = entries.peek().is_none()
        || entries.any(|entry| if exact { name == entry } else { name.starts_with(entry) });
    is_listed != excludes
}

/// The user's `SOCKET_IFNAME` and `SOCKET_FAMILY`.
#[derive(Clone, Debug, Default)]
pub struct InterfaceChoice {
    pattern: Option<String>,
    ipv6: Option<bool>,
}

impl InterfaceChoice {
    /// Reads both settings. `setting` looks a value up by name.
    pub fn new(setting: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let setting = |name| Some(setting(name)?.trim().to_owned()).filter(|s| !s.is_empty());
        let family = |text: String| match text.to_uppercase().as_str() {
            "AF_INET" => Ok(false),
            "AF_INET6" => Ok(true),
            _ => Err(InterfaceError::Family(text)),
        };
        let ipv6 = setting("SOCKET_FAMILY").map(family).transpose()?;
        Ok(Self { pattern: setting("SOCKET_IFNAME"), ipv6 })
    }

    /// Whether neither setting has a value.
    pub fn is_default(&self) -> bool {
        self.pattern.is_none() && self.ipv6.is_none()
    }

    /// Whether `SOCKET_IFNAME` has a value.
    pub fn has_pattern(&self) -> bool {
        self.pattern.is_some()
    }

    /// Whether `SOCKET_FAMILY` allows the IP version of `address`.
    pub fn allows_family_of(&self, address: IpAddr) -> bool {
        self.ipv6.is_none_or(|v6| v6 == address.is_ipv6())
    }

    /// Chooses the interfaces for a rank that its peers contact at `own_address`. If that is a
    /// loopback address, the job is on one host and uses only loopback.
    pub fn for_rank(&self, all: &[Interface], own_address: IpAddr) -> Result<Vec<Interface>> {
        if self.pattern.is_some() || !own_address.is_loopback() && self.ipv6.is_some() {
            let chosen = self.matching(all, own_address)?;
            if !own_address.is_loopback() {
                return Ok(chosen);
            }
        }
        let unnamed =
            || Interface { name: own_address.to_string(), address: own_address, prefix: 0 };
        let own = all.iter().find(|i| i.address == own_address).cloned().unwrap_or_else(unnamed);
        // InfiniBand is likely to be faster than the network on which the ranks met.
        let is_faster =
            |i: &&Interface| i.is_infiniband() && i.address.is_ipv6() == own_address.is_ipv6();
        let may_move = !own.is_infiniband() && !own_address.is_loopback();
        Ok(vec![all.iter().find(is_faster).filter(|_| may_move).cloned().unwrap_or(own)])
    }

    /// The addresses that the settings allow and that other hosts may reach, best first.
    pub fn advertised(&self, all: &[Interface]) -> Vec<IpAddr> {
        let is_allowed = |i: &&Interface| {
            !i.address.is_loopback()
                && self.pattern.as_ref().is_none_or(|pattern| matches(pattern, &i.name))
                && self.allows_family_of(i.address)
        };
        // Control connections take the first address that works, and must outlive a failed RDMA
        // port. So InfiniBand comes late here, though data prefers it.
        // An interface's further addresses come last, so that they crowd out no other interface.
        let mut seen = HashSet::new();
        let mut ranked = Vec::from_iter(all.iter().filter(is_allowed).map(|i| {
            let is_alias = !seen.insert((&i.name, i.address.is_ipv6()));
            let is_link_local = matches!(i.address, IpAddr::V4(ip) if ip.is_link_local());
            let rank = (is_alias, i.is_for_guests(), is_link_local, i.is_infiniband());
            (rank, i.address)
        }));
        ranked.sort_by_key(|&(rank, address)| (rank, address.is_ipv6()));
        ranked.into_iter().map(|(_, address)| address).take(MAX_ADDRESSES).collect()
    }

    /// The address of the first interface that the settings select, or none if neither setting has
    /// a value.
    pub fn first_address(&self) -> Result<Option<IpAddr>> {
        if self.is_default() {
            return Ok(None);
        }
        let all = Interface::all();
        let best = [self, &Self::default()]
            .into_iter()
            .find_map(|it| it.advertised(&all).first().copied());
        Ok(Some(self.matching(&all, best.unwrap_or(Ipv4Addr::LOCALHOST.into()))?[0].address))
    }

    /// Returns one address for each matching interface, sorted by name. Without a pattern, only the
    /// interface that has `default_address` matches.
    fn matching(&self, all: &[Interface], default_address: IpAddr) -> Result<Vec<Interface>> {
        let is_named = |name: &str| match &self.pattern {
            Some(pattern) => matches(pattern, name),
            None => all.iter().any(|i| i.name == name && i.address == default_address),
        };
        let mut chosen = all.to_vec();
        chosen.retain(|i| is_named(&i.name) && self.allows_family_of(i.address));
        if chosen.iter().any(|i| !i.address.is_loopback()) {
            chosen.retain(|i| !i.address.is_loopback());
        }
        // Sort by length first, so that eth2 comes before eth10.
        chosen.sort_by_key(|Interface { name, address, .. }| {
            (
                name.len(),
                name.clone(),
                *address != default_address,
                address.is_ipv6() != default_address.is_ipv6(),
            )
        });
        chosen.dedup_by(|a, b| a.name == b.name);
        if chosen.is_empty() { Err(self.no_match_error(all, default_address)) } else { Ok(chosen) }
    }

    /// The `chosen` interface's address in the other IP version, if the settings allow both
    /// versions.
    pub fn twin(&self, all: &[Interface], chosen: &Interface) -> Option<IpAddr> {
        let mut addresses = all.iter().filter(|i| i.name == chosen.name).map(|i| i.address);
        let twin = addresses.find(|address| address.is_ipv6() != chosen.address.is_ipv6());
        twin.filter(|twin| self.ipv6.is_none() && !twin.is_loopback())
    }

    fn no_match_error(&self, all: &[Interface], default_address: IpAddr) -> InterfaceError {
        let names = match &self.pattern {
            Some(pattern) => format!("matches SOCKET_IFNAME={pattern:?}"),
            None => format!("has the address {default_address}"),
        };
        let family = match self.ipv6 {
            Some(true) => " and has an address of SOCKET_FAMILY=AF_INET6",
            Some(false) => " and has an address of SOCKET_FAMILY=AF_INET",
            None => "",
        };
        let all: Vec<_> = all.iter().map(|i| format!("{} ({})", i.name, i.address)).collect();
        InterfaceError::NoMatch(names + family, all.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(name: &str, ip: &str) -> Interface {
        Interface { name: name.into(), address: ip.parse().unwrap(), prefix: 24 }
    }

    #[test]
    fn ethernet_is_advertised_first_and_bridges_last_and_each_interface_before_any_alias() {
        let mut all = vec![interface("lo", "127.0.0.1"), interface("docker0", "172.17.0.1")];
        all.push(interface("eth0", "2001:db8::1"));
        all.extend((1..40).map(|host| interface("eth0", &format!("192.0.2.{host}"))));
        all.extend([interface("eth1", "198.51.100.1"), interface("ib0", "203.0.113.1")]);
        let advertised = |pattern: &str, family: &str| {
            let setting =
                |name: &str| Some(if name == "SOCKET_IFNAME" { pattern } else { family }.into());
            let addresses = InterfaceChoice::new(setting).unwrap().advertised(&all);
            assert!(addresses.len() <= MAX_ADDRESSES);
            Vec::from_iter(addresses.iter().take(6).map(ToString::to_string)).join(" ")
        };
        let best = "192.0.2.1 198.51.100.1 2001:db8::1 203.0.113.1 172.17.0.1 192.0.2.2";
        assert_eq!(advertised("", ""), best);
        assert_eq!(advertised("^eth0,ib", ""), "198.51.100.1 172.17.0.1");
        assert_eq!(advertised("", "AF_INET6"), "2001:db8::1");
        assert_eq!(advertised("lo", ""), "");
    }

    /// The chosen addresses, or the error.
    fn choose(pattern: &str, family: &str, own_address: &str) -> String {
        let all = [
            ("lo", "127.0.0.1"),
            ("eth10", "192.0.2.10"),
            ("eth1", "192.0.2.1"),
            ("ib0", "192.0.2.20"),
            ("eth1", "2001:db8::1"),
        ];
        let all = all.map(|(name, ip)| interface(name, ip));
        let setting =
            |name: &str| Some(if name == "SOCKET_IFNAME" { pattern } else { family }.into());
        match InterfaceChoice::new(setting)
            .and_then(|c| c.for_rank(&all, own_address.parse().unwrap()))
        {
            Ok(chosen) => {
                chosen.iter().map(|i| i.address.to_string()).collect::<Vec<_>>().join(" ")
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn patterns_follow_the_grammar_of_nccl() {
        for (pattern, addresses) in [
            ("", "192.0.2.20"),
            ("eth1", "192.0.2.1 192.0.2.10"),
            ("=eth1", "192.0.2.1"),
            ("=eth1:2, ib0,", "192.0.2.20 192.0.2.1"),
            ("^eth1", "192.0.2.20"),
            ("^=eth1,ib0", "192.0.2.10"),
            ("lo", "127.0.0.1"),
        ] {
            assert_eq!(choose(pattern, "", "192.0.2.20"), addresses, "{pattern}");
        }
    }

    #[test]
    fn the_family_comes_from_the_setting_or_from_the_job_address() {
        assert_eq!(choose("eth", "AF_INET6", "192.0.2.20"), "2001:db8::1");
        assert_eq!(choose("", "AF_INET6", "192.0.2.1"), "2001:db8::1");
        assert_eq!(choose("=eth1", "", "2001:db8::1"), "2001:db8::1");
        assert_eq!(choose("=eth1", "af_inet", "2001:db8::1"), "192.0.2.1");
    }

    #[test]
    fn a_job_on_one_host_stays_on_loopback() {
        assert_eq!(choose("eth", "", "127.0.0.1"), "127.0.0.1");
        assert_eq!(choose("", "AF_INET6", "127.0.0.1"), "127.0.0.1");
    }

    #[test]
    fn no_match_lists_the_available_interfaces() {
        for (pattern, family) in [("wlan", ""), ("^", ""), ("ib", "AF_INET6"), ("", "AF_INET6")] {
            let error = choose(pattern, family, "192.0.2.20");
            assert!(error.contains(pattern) && error.contains("ib0 (192.0.2.20)"), "{error}");
        }
        assert!(choose("", "6", "192.0.2.20").contains("must be AF_INET or AF_INET6"));
    }
}
