//! Profiler plugins, on device work.

use std::env;

use oxccl::{Sum, device::op};
use oxccl_harness::profile::{Profile, assert_events};

use crate::{
    common::{self, directory_of},
    device_rank::{DeviceRank, config, plugin_directory},
};

#[test]
fn work_is_enqueued_and_then_begins_and_ends_in_order() {
    common::processes(1, || {
        let directories = [plugin_directory(), directory_of("liboxccl_test_profiler.so")];
        let config = config().set("PLUGIN_PATH", env::join_paths(directories).unwrap());
        let (profile, config) = Profile::with_config(config, "device");
        common::threads(&config, 2, |world| {
            let device_rank = DeviceRank::new(&world);
            let peer = 1 - world.rank();
            let [input, output] = [(); 2].map(|()| device_rank.put(&[1_u32; 1000]));
            device_rank.enqueue(op::all_reduce(input, output, Sum));
            device_rank.group([op::send(input, peer, 4), op::recv(output, peer, 4)]).unwrap();
            device_rank.finish().unwrap();
            let capture = || device_rank.group([op::broadcast(input, output, 1)]);
            let mut graph = device_rank.stream.capture(capture).unwrap();
            graph.launch(&device_rank.stream).unwrap();
            device_rank.finish().unwrap();
            world.barrier().unwrap();
        });
        for rank in 0..2 {
            let events = profile.events(rank).concat();
            let (enqueued, mut run): (Vec<_>, Vec<_>) =
                events.into_iter().partition(|event| event.starts_with("DeviceEnqueued"));
            let patterns = [
                "id: 1, is_captured: false..all_reduce..bytes: 4000..transfers: []",
                "id: 2, is_captured: false, call: RNone..sends: true..sends: false..bytes: 4000",
                "id: 3, is_captured: true..broadcast..root: 1",
            ];
            assert_events(&enqueued, &patterns);
            // The host may miss a replay that is short.
            run.retain(|event| event != "DeviceReplayed { id: 3 }");
            assert_events(
                &run,
                &["Began { id: 1", "Ended { id: 1", "Began { id: 2", "Ended { id: 2"],
            );
        }
    });
}
