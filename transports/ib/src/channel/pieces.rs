//! Splits a large message into RDMA writes: one stripe per queue pair, in pieces that fit the
//! port's limit.

/// A message uses another queue pair only if each stripe then has at least this many bytes.
const SMALLEST_STRIPE: usize = 16 << 10;

/// Stripes start at multiples of this, so that two queue pairs seldom write the same cache line.
const ALIGN: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub(super) qp: usize,
    pub(super) size: usize,
    pub(super) ends_stripe: bool,
}

fn stripe(size: usize, qps: usize) -> usize {
    size.div_ceil((size / SMALLEST_STRIPE).clamp(1, qps)).next_multiple_of(ALIGN)
}

/// How many queue pairs, from the first, carry part of a non-empty message.
pub(super) fn qps_used(size: usize, qps: usize) -> usize {
    size.div_ceil(stripe(size, qps))
}

/// The piece that starts at `offset`.
pub(super) fn piece(size: usize, offset: usize, qps: usize, largest: usize) -> Piece {
    let stripe = stripe(size, qps);
    let qp = offset / stripe;
    let left = size.min((qp + 1) * stripe) - offset;
    Piece { qp, size: left.min(largest), ends_stripe: left <= largest }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_tile_a_message_and_end_each_stripe_once() {
        let sizes = [4225, 32_767, 32_768, 100_001, (2 << 20) + 1, 5 << 30];
        for (size, qps) in sizes.into_iter().flat_map(|s| [1, 2, 3, 128].map(|qps| (s, qps))) {
            let largest = if size > 1 << 30 { 1 << 30 } else { 10_000 };
            let mut offset = 0;
            let mut ended = 0;
            while offset < size {
                let piece = piece(size, offset, qps, largest);
                assert!((1..=largest).contains(&piece.size) && piece.qp == ended, "{piece:?}");
                offset += piece.size;
                ended += usize::from(piece.ends_stripe);
            }
            assert_eq!((offset, ended), (size, qps_used(size, qps)));
            assert!(ended <= qps);
        }
        assert_eq!([32_767, 32_768, 1 << 20].map(|size| qps_used(size, 4)), [1, 2, 4]);
    }
}
