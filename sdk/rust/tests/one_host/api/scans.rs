//! What is particular to scans. The matrix and `operators` test their results.

use oxccl::{Average, ErrorKind, Sum};

use crate::{
    common::{config, threads},
    support::{assert_fails, assert_usable},
};

const SCAN_ALGORITHMS: [&str; 3] = ["scan_oneshot", "scan_doubling", "scan_chain"];

#[test]
fn an_exscan_leaves_rank_0s_output_alone_whatever_its_length() {
    for algorithm in SCAN_ALGORITHMS {
        threads(&config().set("ALGO", algorithm), 3, |world| {
            let rank = world.rank();
            for first_len in [0, 2, 5] {
                let len = if rank == 0 { first_len } else { 2 };
                let mut output = vec![77_u32; len];
                world.exscan(&[10_u32 << rank; 2], &mut output, Sum).unwrap();
                assert_eq!(output, vec![[77, 10, 30][rank]; len], "{algorithm}");
            }
        });
    }
}

#[test]
fn the_average_is_refused_and_the_communicator_stays_usable() {
    threads(&config(), 2, |world| {
        let data = &mut [1.0_f32; 3];
        let refused = [world.scan_in_place(data, Average), world.exscan_in_place(data, Average)];
        for outcome in refused {
            assert_fails(outcome, ErrorKind::InvalidArgument, &["a scan has no average"]);
        }
        assert_usable(&world);
    });
}

#[test]
fn scans_run_when_the_allowed_algorithms_have_none() {
    for (allowed, expected) in [("ring", "scan_oneshot"), ("ring;scan:scan_chain", "scan_chain")] {
        threads(&config().set("ALGO", allowed), 2, |world| {
            let mut data = [1_u64];
            world.scan_in_place(&mut data, Sum).unwrap();
            assert_eq!(data, [world.rank() as u64 + 1]);
            assert_eq!(world.latest_algorithm().unwrap(), expected);
        });
    }
}

#[test]
fn a_prefix_of_one_input_has_the_canonical_nan_under_every_algorithm() {
    for algorithm in SCAN_ALGORITHMS {
        threads(&config().set("ALGO", algorithm), 3, |world| {
            let input = [f32::from_bits(0xffc0_0001)];
            let [mut inclusive, mut exclusive] = [input; 2];
            world.scan_in_place(&mut inclusive, Sum).unwrap();
            world.exscan_in_place(&mut exclusive, Sum).unwrap();
            let expected = if world.rank() == 0 { input[0].to_bits() } else { 0x7fff_ffff };
            assert_eq!([inclusive[0], exclusive[0]].map(f32::to_bits), [0x7fff_ffff, expected]);
        });
    }
}
