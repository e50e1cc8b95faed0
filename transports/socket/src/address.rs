//! What a listener tells its peer.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use oxccl_sdk::{Error, Result, tcp::Token};

/// As text: the token in hexadecimal, and each place, with spaces between.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) token: Token,
    /// One for each version of IP that the listener has, best first.
    pub(crate) places: Vec<SocketAddr>,
}

impl Address {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (token, places) = str::from_utf8(bytes).ok()?.split_once(' ')?;
            let places = places.splitn(2, ' ').map(|place| place.parse().ok());
            let places = places.collect::<Option<_>>()?;
            Some(Self { token: Token::from_str_radix(token, 16).ok()?, places })
        };
        parse().ok_or_else(|| Error::new("a peer's address is malformed"))
    }

    /// The place to connect to from an interface with these addresses, and the one to come from, if
    /// any is of its version.
    pub(crate) fn route_from(&self, own: &[IpAddr]) -> (SocketAddr, Option<IpAddr>) {
        let route = |&from: &IpAddr| {
            let place = self.places.iter().find(|place| place.is_ipv6() == from.is_ipv6())?;
            Some((*place, Some(from)))
        };
        own.iter().find_map(route).unwrap_or((self.places[0], None))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.token)?;
        self.places.iter().try_for_each(|place| write!(f, " {place}"))
    }
}

/// Parses `bytes` as a listener's address, and panics unless what it took reads back the same.
#[cfg(any(fuzzing, test))]
pub fn fuzz_socket_address(bytes: &[u8]) {
    if let Ok(address) = Address::parse(bytes) {
        assert!(address.places.contains(&address.route_from(&[]).0));
        assert_eq!(Address::parse(address.to_string().as_bytes()), Ok(address));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_rank_connects_by_its_own_version_of_ip_where_the_peer_has_it() {
        let dual = Address::parse(b"1 [2001:db8::1]:7 192.0.2.1:8").unwrap();
        let (four, six) = ("192.0.2.2".parse().unwrap(), "2001:db8::2".parse().unwrap());
        assert_eq!(dual.route_from(&[four]), (dual.places[1], Some(four)));
        assert_eq!(dual.route_from(&[six, four]), (dual.places[0], Some(six)));
        let plain = Address::parse(b"1 192.0.2.1:8").unwrap();
        assert_eq!(plain.route_from(&[six, four]), (plain.places[0], Some(four)));
        assert_eq!(plain.route_from(&[six]), (plain.places[0], None));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn addresses_read_back_and_damaged_ones_do_no_harm(
            token: Token,
            places in prop::collection::vec(any::<(IpAddr, u16)>(), 1..=2),
            (at, byte) in any::<(Index, u8)>(),
        ) {
            let address = Address { token, places: places.into_iter().map(Into::into).collect() };
            let mut bytes = address.to_string().into_bytes();
            prop_assert_eq!(Address::parse(&bytes), Ok(address));
            *at.get_mut(&mut bytes) = byte;
            fuzz_socket_address(&bytes);
        }
    }
}
