//! NCCL's own tuners.

use oxccl::{ErrorKind, Sum};

use super::CPlugin;
use crate::{
    common::{config, threads},
    support::assert_fails,
    tuners::all_reduce,
};

fn mock(version: u8, definitions: &[&str]) -> CPlugin {
    CPlugin::new("mock_tuner.c", "libnccl-tuner.so", version, definitions)
}

#[test]
fn a_tuner_of_any_version_chooses_among_the_algorithms_that_nccl_has_too() {
    for version in 2..=6 {
        let plugin = mock(version, &[]);
        threads(&config().set("TUNER_PLUGIN", &plugin.file), 3, |world| {
            assert_eq!([1000, 1001].map(|len| all_reduce(&world, len)), ["ring", "tree"]);
            world.all_gather_in_place(&mut [0_u8; 3]).unwrap();
            assert_eq!(world.latest_algorithm().unwrap(), "circulant");
            world.barrier().unwrap();
        });
        assert_eq!(["mock_ranks", "mock_hosts"].map(|name| plugin.count(name)), [3, 1]);
        plugin.assert_settles("mock_contexts", 0);
    }
}

#[test]
fn as_in_nccl_a_tuner_that_fails_fails_the_call() {
    let plugin = mock(4, &["FAILS"]);
    threads(&config().set("TUNER_PLUGIN", &plugin.file), 2, |world| {
        let outcome = world.all_reduce_in_place(&mut [1_u32], Sum);
        assert_fails(outcome, ErrorKind::Plugin, &["nccl-tuner", "getCollInfo"]);
    });
}
