//! Large calls on ranks that have workers, which a machine with few cores never gives several
//! ranks.

use std::time::Instant;

use oxccl_abi::{Call, Collective, DataType};
use oxccl_engine::{CollArgs, Engine};
use oxccl_link::{Cpus, Transports};
use oxccl_workers::Workers;

use crate::one_thread::{engines_on, transports};

/// An odd count of over 8 MiB, so that the last piece is short and stores are non-temporal.
const COUNT: usize = 2_200_003;

fn input(rank: usize) -> Vec<u32> {
    (0..COUNT).map(|index| (index * (rank + 3)) as u32).collect()
}

/// Each rank's output of one call.
fn run(engines: &mut [Engine], call: Call<'static>) -> Vec<Vec<u32>> {
    let inputs = Vec::from_iter((0..engines.len()).map(input));
    let mut outputs = vec![vec![0_u32; COUNT]; engines.len()];
    let submit = |(rank, engine): (usize, &mut Engine)| {
        let args =
            CollArgs::new(call, inputs[rank].as_ptr().cast(), outputs[rank].as_mut_ptr().cast());
        // SAFETY: the buffers have the call's count, and are not touched until it has an outcome.
        unsafe { engine.submit_collective(&args) }
    };
    let requests = Vec::from_iter(engines.iter_mut().enumerate().map(submit));
    let mut finished = 0;
    while finished < engines.len() {
        finished = 0;
        for (engine, &request) in engines.iter_mut().zip(&requests) {
            engine.poll();
            engine.tick(Instant::now());
            finished += usize::from(engine.outcome(request).map(Result::unwrap).is_some());
        }
    }
    outputs
}

#[test]
fn shared_copies_and_reductions_give_the_right_result_in_wide_frames() {
    for (size, algorithm) in
        [(2, "oneshot,direct"), (2, "twoshot,ring"), (4, "twoshot,direct"), (3, "tree")]
    {
        // Node 0 exists on every machine, so the segments are placed too.
        let cpus = Cpus { workers: Workers::new(3), numa_node: Some(0) };
        let with_workers = Transports { cpus, ..transports(|warning| panic!("{warning}")) };
        let (mut engines, _) = engines_on(with_workers, size, algorithm);
        let add = |a: Vec<u32>, b: Vec<u32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        let sums = (0..size).map(input).reduce(add).unwrap();
        for (collective, expected) in
            [(Collective::ALL_REDUCE, sums), (Collective::BROADCAST, input(0))]
        {
            let outputs = run(&mut engines, Call::new(collective, DataType::U32, COUNT));
            assert!(
                outputs.iter().all(|output| *output == expected),
                "{collective} by {algorithm}"
            );
        }
    }
}
