//! Sums among more ranks than threads could be afforded for: one thread polls all the engines.

use oxccl_abi::{Call, Collective, DataType};
use oxccl_engine::{CollArgs, Engine};

use crate::one_thread::engines;

const RANKS: usize = 512;

/// The bits of the bf16 numbers 1 and 512.
const ONE: u16 = 0x3f80;
const TOTAL: u16 = 0x4400;

#[test]
fn the_bf16_ones_of_512_ranks_sum_to_512() {
    // A ring's reduce adds through as many hops as its all-reduce, in two steps a rank, not 2,000.
    for (algorithm, collective) in [("ring", Collective::REDUCE), ("tree", Collective::ALL_REDUCE)]
    {
        let mut outputs = vec![0_u16; RANKS];
        let mut engines = engines(RANKS, algorithm, |text| panic!("{text}")).0;
        let submit = |(engine, output): (&mut Engine, &mut u16)| {
            let args = CollArgs::new(
                Call::new(collective, DataType::BF16, 1),
                std::ptr::from_ref(&ONE).cast(),
                std::ptr::from_mut(output).cast(),
            );
            // SAFETY: each buffer has the call's one element, and outlives the engines.
            unsafe { engine.submit_collective(&args) }
        };
        let request_ids = Vec::from_iter(engines.iter_mut().zip(&mut outputs).map(submit));
        while engines.iter_mut().fold(false, |moved, engine| moved | engine.poll()) {}
        for (engine, request_id) in engines.iter_mut().zip(request_ids) {
            assert_eq!(engine.outcome(request_id), Some(Ok(())), "{algorithm}");
        }
        let results = if collective.is_rooted() { &outputs[..1] } else { &outputs[..] };
        assert_eq!(results, vec![TOTAL; results.len()], "{algorithm}");
    }
}
