//! Calls that are put together at run time, in host memory.

use oxccl::{
    ErrorKind,
    untyped::{Call, Collective, DataType, ReduceOp, Span},
};

use crate::{
    common::{config, threads},
    support::assert_fails,
};

fn span(data: &mut [u32]) -> Span<'_> {
    // SAFETY: the span borrows the elements.
    unsafe {
        Span::from_raw(data.as_mut_ptr().expose_provenance() as u64, data.len(), DataType::U32)
    }
}

#[test]
fn a_call_ignores_the_arguments_that_its_collective_has_no_use_for() {
    threads(&config(), 2, |world| {
        let rank = world.rank();
        for collective in [Collective::ALL_GATHER, Collective::ALL_GATHER_V] {
            let mut input = [rank as u32 + 1];
            let mut output = [0; 2];
            let stray = [9 + rank];
            // The ranks differ in all of these, which would otherwise be a mismatch.
            let call = Call::collective(collective, span(&mut input), span(&mut output))
                .reduction([ReduceOp::MIN, ReduceOp::MAX][rank])
                .root(rank)
                .counts(&[1, 1])
                .output_counts(&stray);
            // SAFETY: the spans are host memory, which is borrowed until the call is over.
            world.run(unsafe { call.on_host() }).unwrap();
            assert_eq!(output, [1, 2], "{collective}");
        }
    });
}

#[test]
fn scans_run_in_place_and_out_of_place() {
    threads(&config(), 3, |world| {
        let rank = world.rank();
        for (collective, sums) in [(Collective::SCAN, [1, 3, 7]), (Collective::EXSCAN, [1, 1, 3])] {
            let [mut data, mut output] = [[1 << rank]; 2];
            let input = span(&mut data);
            for target in [span(&mut output), input] {
                let call = Call::collective(collective, input, target);
                // SAFETY: the spans are host memory, which is borrowed until the call is over.
                world.run(unsafe { call.on_host() }).unwrap();
            }
            assert_eq!([data, output], [[sums[rank]]; 2], "{collective}");
        }
    });
}

#[test]
fn an_unknown_collective_is_refused() {
    let world = config().threads(1).unwrap().remove(0);
    let call = Call::collective(Collective::from_code(200), span(&mut []), span(&mut []));
    // SAFETY: the spans are empty.
    let outcome = world.run(unsafe { call.on_host() });
    assert_fails(outcome, ErrorKind::InvalidArgument, &["no such collective"]);
}
