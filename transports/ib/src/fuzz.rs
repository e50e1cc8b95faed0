//! Fuzz targets for user text and for bytes from a peer.

#![cfg_attr(not(fuzzing), allow(unreachable_pub, reason = "a fuzzer's build exports these"))]

use crate::{
    handshake::{Hello, RdmaAddress},
    hca::HcaFilter,
};

/// A valid pattern selects exactly the ports that its negation does not.
pub fn fuzz_hca(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let pattern = text.trim_start_matches('^');
    match [pattern, &format!("^{pattern}")].map(HcaFilter::parse) {
        [Ok(filter), Ok(negation)] => {
            for (device, port) in [("mlx5_0", 1), ("mlx5_10", 2), (pattern, 1)] {
                let admit = [&filter, &negation].map(|which| which.select(device, port).is_some());
                assert_ne!(admit[0], admit[1]);
            }
        }
        [filter, negation] => assert_eq!(filter.err(), negation.err()),
    }
}

/// Two ports that decode have a route either both ways or neither.
pub fn fuzz_handshake(bytes: &[u8]) {
    if let Ok((address, rest)) = postcard::take_from_bytes::<RdmaAddress>(bytes)
        && let Ok(Hello { port, .. }) = postcard::from_bytes(rest)
    {
        assert_eq!(address.port.route(&port).is_ok(), port.route(&address.port).is_ok());
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index};

    use super::*;
    use crate::port::{Fabric, tests::port};

    proptest! {
        #[test]
        fn any_pattern_is_taken_or_refused(pattern in "[=^]{0,2}(mlx5|_1|0|[:,]|[-2 é]){0,12}") {
            fuzz_hca(pattern.as_bytes());
        }

        #[test]
        fn a_damaged_handshake_does_no_harm(edits in vec(any::<(Index, u8)>(), 0..4)) {
            let port = port(Fabric::Roce, "fe80::1");
            let sockets = vec!["[::1]:9".parse().unwrap()];
            let address = RdmaAddress { sockets, token: 1, port: port.clone(), qps: 2 };
            let hello = Hello { port, queue_pairs: vec![17, 18] };
            let mut bytes = postcard::to_stdvec(&(address, hello)).unwrap();
            edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            fuzz_handshake(&bytes);
        }
    }
}
