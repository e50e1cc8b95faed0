//! The shape of each collective's buffers, and what its bandwidth means.

use crate::Collective::{self, *};
use crate::Operator;

impl Collective {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, AllReduce | ReduceScatter | Reduce | Scan | Exscan)
    }

    /// Whether the collective supports `operator`. A scan has no average.
    pub(crate) fn takes(self, operator: Operator) -> bool {
        operator != Operator::Average || !matches!(self, Scan | Exscan)
    }

    pub(crate) fn is_rooted(self) -> bool {
        matches!(self, Broadcast | Reduce | Gather | Scatter)
    }

    /// How many blocks the input and the output hold.
    pub(crate) fn blocks(self, ranks: usize) -> (usize, usize) {
        match self {
            AllReduce | Broadcast | Reduce | SendRecv | Scan | Exscan => (1, 1),
            AllGather | Gather => (1, ranks),
            ReduceScatter | Scatter => (ranks, 1),
            AllToAll => (ranks, ranks),
        }
    }

    /// The elements in a block, when the larger buffer may take `bytes`. Where a buffer has a block
    /// for each rank, blocks are whole multiples of 16 bytes.
    pub(crate) fn count(self, bytes: usize, element_size: usize, ranks: usize) -> usize {
        match self {
            AllReduce | Broadcast | Reduce | SendRecv | Scan | Exscan => bytes / element_size,
            _ => bytes / ranks / 16 * 16 / element_size,
        }
    }

    /// Bus bandwidth over algorithm bandwidth: how many buffers' worth a rank's link must carry.
    pub(crate) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            Broadcast | Reduce | SendRecv | Scan | Exscan => 1.0,
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => others,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_blocks_for_each_rank_are_rounded_to_16_bytes() {
        assert_eq!(AllReduce.count(1003, 4, 3), 250);
        assert_eq!(AllGather.count(1003, 4, 3), 80);
        assert_eq!(AllToAll.count(1003, 1, 3), 320);
        assert_eq!(Scatter.count(31, 8, 2), 0);
    }

    #[test]
    fn bus_factors_are_those_of_nccl_tests() {
        assert_eq!([AllReduce, Gather, Reduce].map(|it| it.bus_factor(4)), [1.5, 0.75, 1.0]);
    }
}
