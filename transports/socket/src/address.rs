//! The address that a listener gives to its peer.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use oxccl_sdk::{Error, Result, tcp::Token};

/// Encoded as text: the token in hexadecimal, then each endpoint, separated by spaces.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ListenerAddress {
    pub(crate) token: Token,
    /// One endpoint for each IP version that the listener has, best first.
    pub(crate) endpoints: Vec<SocketAddr>,
}

impl ListenerAddress {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (token, endpoints) = str::from_utf8(bytes).ok()?.split_once(' ')?;
            let endpoints = endpoints.splitn(2, ' ').map(|endpoint| endpoint.parse().ok());
            let endpoints = endpoints.collect::<Option<_>>()?;
            Some(Self { token: Token::from_str_radix(token, 16).ok()?, endpoints })
        };
        parse().ok_or_else(|| Error::new("a peer's address is malformed"))
    }

    /// Chooses the endpoint to connect to from an interface with the addresses `own`, and the
    /// source address of the same IP version, if there is one.
    pub(crate) fn route_from(&self, own: &[IpAddr]) -> (SocketAddr, Option<IpAddr>) {
        let route = |&from: &IpAddr| {
            let endpoint =
                self.endpoints.iter().find(|endpoint| endpoint.is_ipv6() == from.is_ipv6())?;
            Some((*endpoint, Some(from)))
        };
        own.iter().find_map(route).unwrap_or((self.endpoints[0], None))
    }
}

impl fmt::Display for ListenerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.token)?;
        self.endpoints.iter().try_for_each(|endpoint| write!(f, " {endpoint}"))
    }
}

/// Parses `bytes` as a listener's address, and panics unless a valid address round-trips.
#[cfg(any(fuzzing, test))]
pub fn fuzz_socket_address(bytes: &[u8]) {
    if let Ok(address) = ListenerAddress::parse(bytes) {
        assert!(address.endpoints.contains(&address.route_from(&[]).0));
        assert_eq!(ListenerAddress::parse(address.to_string().as_bytes()), Ok(address));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_rank_connects_by_its_own_version_of_ip_where_the_peer_has_it() {
        let dual = ListenerAddress::parse(b"1 [2001:db8::1]:7 192.0.2.1:8").unwrap();
        let four = "192.0.2.2".parse().unwrap();
        let six = "2001:db8::2".parse().unwrap();
        assert_eq!(dual.route_from(&[four]), (dual.endpoints[1], Some(four)));
        assert_eq!(dual.route_from(&[six, four]), (dual.endpoints[0], Some(six)));
        let plain = ListenerAddress::parse(b"1 192.0.2.1:8").unwrap();
        assert_eq!(plain.route_from(&[six, four]), (plain.endpoints[0], Some(four)));
        assert_eq!(plain.route_from(&[six]), (plain.endpoints[0], None));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn addresses_round_trip_and_corrupt_ones_are_handled(
            token: Token,
            endpoints in prop::collection::vec(any::<(IpAddr, u16)>(), 1..=2),
            (at, byte) in any::<(Index, u8)>(),
        ) {
            let address = ListenerAddress { token, endpoints: endpoints.into_iter().map(Into::into).collect() };
            let mut bytes = address.to_string().into_bytes();
            prop_assert_eq!(ListenerAddress::parse(&bytes), Ok(address));
            *at.get_mut(&mut bytes) = byte;
            fuzz_socket_address(&bytes);
        }
    }
}
