//! How much data a job keeps in flight on its links between hosts.

use std::time::Duration;

/// The most bytes a second that one rank is expected to send over a long link.
const MAX_RATE: f64 = 5e9;

/// The bytes that fill a link of `bandwidth` for a round trip between any two ranks. That takes at
/// most twice the longest round trip to the rendezvous server.
///
/// All ranks have the same two figures. The result orders a plan's messages, and has no part in the
/// choice of a plan, so the measured delay cannot change a job's bits.
pub(crate) fn bytes(round_trip_to_server: Duration, bandwidth: f64) -> usize {
    (2.0 * round_trip_to_server.as_secs_f64() * bandwidth.min(MAX_RATE)) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_link_gets_megabytes_and_a_cluster_at_most_a_few_chunks() {
        assert_eq!(bytes(Duration::from_millis(50), 125e6), 12_500_000);
        assert_eq!(bytes(Duration::from_micros(50), 50e9), 500_000);
    }
}
