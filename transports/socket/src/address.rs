//! The address that a listener gives to its peer.

use std::{fmt, net::SocketAddr};

use oxccl_sdk::{
    Error, Result,
    tcp::{MAX_ADDRESSES, Token},
};

/// Encoded as text: the token in hexadecimal, then each endpoint, separated by spaces.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ListenerAddress {
    pub(crate) token: Token,
    /// The listener's addresses, best first.
    pub(crate) endpoints: Vec<SocketAddr>,
}

impl ListenerAddress {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (token, endpoints) = str::from_utf8(bytes).ok()?.split_once(' ')?;
            let endpoints =
                endpoints.splitn(MAX_ADDRESSES, ' ').map(|endpoint| endpoint.parse().ok());
            let endpoints = endpoints.collect::<Option<_>>()?;
            Some(Self { token: Token::from_str_radix(token, 16).ok()?, endpoints })
        };
        parse().ok_or_else(|| Error::new("a peer's address is malformed"))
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
        assert!((1..=MAX_ADDRESSES).contains(&address.endpoints.len()));
        assert_eq!(ListenerAddress::parse(address.to_string().as_bytes()), Ok(address));
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn addresses_round_trip_and_corrupt_ones_are_handled(
            token: Token,
            endpoints in prop::collection::vec(any::<(IpAddr, u16)>(), 1..=MAX_ADDRESSES),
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
