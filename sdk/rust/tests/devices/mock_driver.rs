//! What only the mock drivers can arrange.

use std::{env, fs, path::Path};

use oxccl::{
    Communicator, Config, ErrorKind, Sum,
    device::{Route, StreamRef, op},
};

use crate::{
    cluster::{self, Cluster},
    common,
    device_rank::{self, DeviceRank, config, device, small_fifos},
    order,
    routes::{awkward, part, run, run_on_host, whole},
    suite::TestRank,
    support::{assert_fails, assert_usable},
};

/// As [`common::processes`], with a variable set for each rank that `applies` to.
pub(crate) fn with_variable(
    size: usize,
    variable: &str,
    applies: impl Fn(usize) -> bool,
    rank: impl FnOnce(),
) {
    if common::is_rank() {
        return rank();
    }
    let prefix = |rank| if applies(rank) { vec!["env".into(), variable.into()] } else { vec![] };
    common::assert_all_passed(&common::outputs(common::ranks(size, prefix)));
}

#[test]
fn devices_that_reach_each_other_are_mapped() {
    common::processes(3, || {
        run(&DeviceRank::new(&config().init().unwrap()), part(0, 13, 1), |_| Route::Mapped);
        let threads = |world| run(&DeviceRank::new(&world), part(1, 29, 1), |_| Route::Mapped);
        common::threads(&config(), 2, threads);
    });
}

#[test]
fn devices_that_do_not_are_staged() {
    with_variable(
        3,
        "OXCCL_TEST_PEER_ACCESS=0",
        |_| true,
        || {
            let world = small_fifos(config()).init().unwrap();
            let device_rank = DeviceRank::on(&world, &device("cuda", world.rank() % 2));
            let route = |peer: usize| [Route::Mapped, Route::Staged][(peer + world.rank()) % 2];
            run(&device_rank, part(0, 7, 2), route);
        },
    );
}

#[test]
fn a_mapping_that_shows_the_wrong_data_is_not_used() {
    with_variable(
        3,
        "OXCCL_TEST_BROKEN_PEER_ACCESS=1",
        |_| true,
        || {
            let world = small_fifos(config()).init().unwrap();
            let device_rank = DeviceRank::on(&world, &device("cuda", world.rank() % 2));
            let route = |peer: usize| [Route::Mapped, Route::Staged][(peer + world.rank()) % 2];
            run(&device_rank, part(0, 29, 2), route);
            let threads = |world| run(&DeviceRank::new(&world), part(1, 97, 1), |_| Route::Staged);
            common::threads(&small_fifos(config()), 2, threads);
        },
    );
}

#[test]
fn a_mapping_that_loses_writes_is_not_used() {
    with_variable(
        2,
        "OXCCL_TEST_LOST_PEER_WRITES=1",
        |_| true,
        || {
            let device_rank = DeviceRank::new(&small_fifos(config()).init().unwrap());
            run(&device_rank, part(0, 97, 2), |_| Route::Staged);
        },
    );
}

#[test]
fn a_process_that_cannot_map_gets_its_messages_staged() {
    with_variable(
        3,
        "OXCCL_TEST_IPC=0",
        |rank| rank == 0,
        || {
            let device_rank = DeviceRank::new(&small_fifos(config()).init().unwrap());
            let is_apart = |peer| peer == 0 || device_rank.ranks.rank() == 0;
            run(&device_rank, part(0, 7, 3), |peer| {
                if is_apart(peer) { Route::Staged } else { Route::Mapped }
            });
        },
    );
}

#[test]
fn host_nvidia_and_amd_ranks_get_identical_bits() {
    const VENDORS: [&str; 4] = ["cuda", "rocm", "", "cuda"];
    common::processes(4, || {
        let world = config().init().unwrap();
        let rank = world.rank();
        let vendor = VENDORS[world.rank()];
        let route = |peer| if VENDORS[peer] == vendor { Route::Mapped } else { Route::Proxied };
        if vendor.is_empty() {
            run_on_host(&world, whole(4));
        } else {
            run(&DeviceRank::on(&world, &device(vendor, rank)), whole(4), route);
        }

        let device_rank =
            (!vendor.is_empty()).then(|| DeviceRank::on(&world, &device(vendor, rank)));
        let host = device_rank.is_none().then(|| world.on_host().unwrap());
        for len in [3, 5000, 700_001] {
            let mut data = awkward(rank, len);
            host.iter().for_each(|host| host.all_reduce_in_place(&mut data, Sum).unwrap());
            if let Some(device_rank) = &device_rank {
                let there = device_rank.put(&data);
                device_rank.enqueue(op::all_reduce(there, there, Sum));
                data = there.get();
            }
            let mut hosts = data.clone();
            world.broadcast_in_place(&mut hosts, 2).unwrap();
            assert!(data == hosts && data != awkward(rank, len), "{len} elements");
        }
    });
}

#[test]
fn hosts_talk_through_the_proxy() {
    const PLACEMENT: [usize; 5] = [0, 0, 1, 0, 1];
    if !common::is_rank() {
        return Cluster::new(&["alpha", "beta"], cluster::ipv4).launch(&PLACEMENT, "192.0.2.1");
    }
    let device_rank =
        DeviceRank::new(&small_fifos(config()).set("ALGO", "hierarchical").init().unwrap());
    let is_near = |peer: usize| PLACEMENT[peer] == PLACEMENT[device_rank.ranks.rank()];
    run(
        &device_rank,
        part(0, 5, 5),
        |peer| if is_near(peer) { Route::Mapped } else { Route::Proxied },
    );
    let data = device_rank.put(&[1_u32; 1 << 20]);
    device_rank.enqueue(op::all_reduce(data, data, Sum));
    assert!(data.get() == [5; 1 << 20]);
    assert_eq!(device_rank.ranks.latest_algorithm().unwrap(), "hierarchical");
    assert!(cluster::bytes_on("eth0") > 4 << 20);
}

/// Settings for the network in `xtask/fixtures/device-net`, whose second adapter `takes` a kind of
/// memory.
fn device_net(takes: &str) -> Config {
    let directories =
        [common::directory_of("liboxccl_device_net.so"), device_rank::plugin_directory()];
    let config = device_rank::each_route()[2]
        .clone()
        .set("PLUGIN_PATH", env::join_paths(directories).unwrap());
    config.set("NET", "devicenet").set("DEVICENET_TAKES", takes)
}

fn within_any_distance(takes: &str) -> Communicator {
    device_net(takes).set("DEVICENET_ALONE", "1").set("NET_GDR_LEVEL", "SYS").init().unwrap()
}

#[test]
fn a_network_takes_device_memory_by_dma_buf_even_if_it_takes_pointers() {
    common::processes(2, || {
        for takes in ["dma-buf", "device,dma-buf"] {
            run(&DeviceRank::new(&within_any_distance(takes)), whole(6), |_| Route::Network);
        }
    });
}

#[test]
fn a_network_takes_device_memory_by_pointer_and_from_a_host_rank() {
    common::processes(3, || match within_any_distance("device") {
        world if world.rank() == 1 => run_on_host(&world, part(0, 3, 7)),
        world => run(&DeviceRank::new(&world), part(0, 3, 7), |_| Route::Network),
    });
}

#[test]
fn the_proxys_slots_stay_registered() {
    common::processes(2, || {
        let log = tempfile::NamedTempFile::new().unwrap();
        let directories = [common::strict_directory(), device_rank::plugin_directory()];
        let config =
            device_rank::each_route()[2].clone().set("NET", "strict").set("STRICT_LOG", log.path());
        let world = config.set("PLUGIN_PATH", env::join_paths(directories).unwrap()).init();
        let device_rank = DeviceRank::new(&world.unwrap());
        let data = device_rank.put(&vec![1_u32; 1 << 20]);
        let ended_after_call = |sum: u32| {
            device_rank.enqueue(op::all_reduce(data, data, Sum));
            assert!(data.get().iter().all(|&value| value == sum));
            fs::read_to_string(&log).unwrap().matches("deregister").count()
        };
        assert_eq!(ended_after_call(2), ended_after_call(4));
        assert_eq!(device_rank.ranks.links()[0].plugin, "strict");
        device_rank.barrier().unwrap();
    });
}

/// A topology in which device 0 shares a switch with the second adapter.
fn write_topology(file: &Path) -> String {
    let device = device("cuda", 0);
    let bus_id = device.pci_path().rsplit('/').next().unwrap();
    let topology = format!(
        r#"<system version="1"><cpu numaid="0"><pci busid="0000:f0:00.0" class="0x060400">
           <pci busid="{bus_id}" class="0x030200"/><pci busid="0000:f2:00.0" class="0x020000"/>
           </pci></cpu></system>"#
    );
    fs::write(file, topology).unwrap();
    bus_id.into()
}

#[test]
fn pci_distance_chooses_the_adapter_and_whether_it_gets_device_memory() {
    common::processes(2, || {
        let file = tempfile::NamedTempFile::new().unwrap();
        let bus_id = write_topology(file.path());
        let near = device_net("dma-buf").set("TOPO_FILE", file.path());
        let far = device_net("dma-buf").set("DEVICENET_ALONE", "1");
        for (config, route) in [
            (near.clone(), Route::Network),
            (near.clone().set("NET_GDR_LEVEL", "LOC"), Route::Proxied),
            (near.clone().set("CHECKSUM", "1"), Route::Proxied),
            (far.clone(), Route::Proxied),
            (far.set("NET_GDR_LEVEL", "3"), Route::Network),
        ] {
            let device_rank = DeviceRank::on(&config.init().unwrap(), &device("cuda", 0));
            run(&device_rank, part(0, 97, 8), |_| route);
        }
        let info = oxccl_context::info(&near.0).unwrap();
        let shown: Vec<_> = info.devices.iter().filter(|d| d.name.starts_with("cuda")).collect();
        assert_eq!((shown.len(), shown[0].bus_id.as_ref()), (4, Some(&bus_id)));
        assert_eq!(shown[0].rails, ["second"]);
    });
}

#[test]
fn a_device_gives_its_memory_only_to_the_adapters_that_are_near_it() {
    common::processes(2, || {
        // Rank 0's device is near the first adapter, which takes only host memory.
        let file = tempfile::NamedTempFile::new().unwrap();
        write_topology(file.path());
        let rank = env::var("RANK").unwrap();
        if rank == "0" {
            let first = r#"<pci busid="0000:f1:00.0"><nic><net name="first"/></nic></pci>"#;
            let second = r#"<pci busid="0000:f2:00.0" class="0x020000"/>"#;
            fs::write(&file, fs::read_to_string(&file).unwrap().replace(second, first)).unwrap();
        }
        for cross_nic in ["2", "1"] {
            let config = device_net("dma-buf").set("TOPO_FILE", file.path());
            let world = config.set("CROSS_NIC", cross_nic).init().unwrap();
            let route =
                if cross_nic == "1" && rank == "1" { Route::Network } else { Route::Proxied };
            run(&DeviceRank::on(&world, &device("cuda", 0)), part(0, 97, 9), |_| route);
        }
    });
}

#[test]
fn a_rank_that_is_out_of_memory_fails_all_and_host_calls_continue() {
    with_variable(
        2,
        "OXCCL_TEST_GPU_MEMORY=1000000",
        |rank| rank == 1,
        || {
            let world = config().init().unwrap();
            let outcome = world.on_device(&device("cuda", 0));
            let error = assert_fails(outcome, ErrorKind::Device, &["rank 1", "out of memory"]);
            assert_eq!(error.rank(), Some(1));
            assert_usable(&world);
        },
    );
}

#[test]
fn dropped_communicators_give_their_memory_back() {
    with_variable(
        2,
        "OXCCL_TEST_GPU_MEMORY=400000000",
        |_| true,
        || {
            let world = config().init().unwrap();
            let device = device("cuda", 0);
            let stream = device.stream().unwrap();
            for _ in 0..5 {
                let ranks = world.on_device(&device).unwrap();
                let mut graph = stream.capture(|| ranks.enqueue(&stream, op::barrier())).unwrap();
                graph.launch(&stream).unwrap();
                stream.synchronize().unwrap();
            }
        },
    );
}

#[test]
fn a_driver_that_does_not_start_leaves_host_calls_working() {
    with_variable(
        2,
        "OXCCL_TEST_DRIVER_ERROR=100",
        |_| true,
        || {
            assert_fails(config().devices("cuda"), ErrorKind::Plugin, &["cuda is unavailable"]);
            assert_usable(&config().init().unwrap());
        },
    );
}

#[test]
fn buffers_and_streams_of_another_device_are_refused() {
    device_rank::threads(&[config()], 1, |_, device_rank| {
        for other in [device("cuda", 1), device("rocm", 0)] {
            let buffer = other.allocate::<u8>(1).unwrap();
            let stream = other.stream().unwrap();
            let words = [&*other.to_string(), "must belong to cuda device 0"];
            let kind = ErrorKind::InvalidArgument;
            assert_fails(device_rank.group([op::broadcast(&buffer, &buffer, 0)]), kind, &words);
            assert_fails(device_rank.ranks.enqueue(&stream, op::barrier()), kind, &words);
            assert_fails(device_rank.stream.write(&buffer, &[0_u8]), kind, &words);
        }
    });
}

/// Calls a function of a mock driver's, which takes at most three words and must succeed.
fn call_driver(name: &str, words: [usize; 3]) {
    let file = if name.starts_with("hip") { "libamdhip64.so.6" } else { "libcuda.so.1" };
    // SAFETY: the plugin has loaded this library, and each test passes what the function takes.
    unsafe {
        let driver = libloading::Library::new(file).unwrap();
        let function = driver.get::<extern "C" fn(usize, usize, usize) -> u32>(name.as_bytes());
        assert_eq!(function.unwrap()(words[0], words[1], words[2]), 0, "{name}");
    }
}

/// The handle that a mock driver's function creates.
fn create(name: &str, [first, second]: [usize; 2]) -> usize {
    let mut handle = 0_usize;
    call_driver(name, [(&raw mut handle).expose_provenance(), first, second]);
    handle
}

#[track_caller]
fn assert_refuses_and_goes_on(device_rank: &DeviceRank, handle: usize, words: &str) {
    // SAFETY: the stream is live, and the call is refused before anything uses it.
    let stream = unsafe { StreamRef::from_raw(handle) };
    assert_fails(device_rank.ranks.enqueue(stream, op::barrier()), ErrorKind::Device, &[words]);
    device_rank.enqueue(op::barrier());
    device_rank.finish().unwrap();
}

#[test]
fn a_raw_stream_of_another_gpu_or_context_is_refused_and_the_communicator_goes_on() {
    common::processes(1, || {
        let world = config().init().unwrap();
        let hip = DeviceRank::on(&world, &device("rocm", 0));
        call_driver("hipSetDevice", [1, 0, 0]);
        let stream = create("hipStreamCreateWithFlags", [1, 0]);
        assert_refuses_and_goes_on(&hip, stream, "does not belong to GPU 0");

        let cuda = DeviceRank::on(&world, &device("cuda", 0));
        let words = "does not belong to the primary context of GPU 0";
        call_driver("cuCtxSetCurrent", [create("cuDevicePrimaryCtxRetain", [1, 0]), 0, 0]);
        assert_refuses_and_goes_on(&cuda, create("cuStreamCreate", [1, 0]), words);
        create("cuCtxCreate_v2", [0, 0]);
        assert_refuses_and_goes_on(&cuda, create("cuStreamCreate", [1, 0]), words);
        // The new context is current, so the default stream is that context's too.
        assert_refuses_and_goes_on(&cuda, 0, words);
    });
}

/// As on a machine with one GPU, where rank 1 cannot pin memory while rank 0's kernel waits.
#[test]
fn threads_that_share_a_gpu_make_their_first_calls_in_turn() {
    with_variable(1, "OXCCL_TEST_GPUS=1", |_| true, order::calls_return_in_turn);
}
