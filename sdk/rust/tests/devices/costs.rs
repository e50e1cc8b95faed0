//! What a call costs, counted on the mock drivers: launches, bytes moved and sleeps.

mod mock_driver {
    use std::{fs, thread, time::Duration};

    use oxccl::{Sum, bf16, device::op};

    use crate::{
        common,
        device_rank::{self, DeviceRank, config, device, each_route, small_fifos},
        mock_counters::{launches_of, traffic_of},
        support::{pattern, summed},
    };

    /// A quarter of a mock GPU's multiprocessors.
    const MAX_BLOCKS: u64 = 4;

    #[test]
    fn a_call_of_any_size_is_one_launch_of_a_few_blocks() {
        // The largest all-reduce has over twice as many rounds as a FIFO has slots.
        device_rank::threads(&[small_fifos(config())], 8, |world, device_rank| {
            let rank = world.rank();
            for len in [8, 256, 40_000, 2_400_000] {
                let data = device_rank.put(&pattern(rank, len));
                let other = device_rank.put(&vec![0_u32; len]);
                let narrow = device_rank.put(&vec![bf16::ONE; len / 4]);
                let part = data.part(0..len / 8);
                let exchange = (0..8).flat_map(|peer| {
                    let block = peer * len / 8..(peer + 1) * len / 8;
                    [op::send(part, peer, 0), op::recv(other.part(block), peer, 0)]
                });
                for calls in [
                    vec![op::all_reduce(data, data, Sum)],
                    vec![op::all_reduce(narrow, narrow, Sum)],
                    vec![op::all_gather(part, other)],
                    vec![op::reduce_scatter(data, other.part(0..len / 8), Sum)],
                    vec![op::all_to_all(data, other)],
                    vec![op::broadcast(other, other, 3)],
                    vec![op::barrier()],
                    exchange.collect(),
                ] {
                    let what = format!("{:?}", calls[0]);
                    let (launches, blocks) =
                        launches_of(device_rank, || device_rank.group(calls).unwrap());
                    assert!(
                        launches == 1 && blocks <= MAX_BLOCKS,
                        "{launches} of {blocks}: {what}"
                    );
                }
                let sums = summed(0..8, len);
                assert!(data.get() == sums && other.get() == sums[..len / 8].repeat(8));
                assert!(narrow.get().iter().all(|sum| sum.to_f32() == 8.0));
            }
        });
    }

    #[test]
    fn a_wait_that_succeeds_at_once_touches_no_host_memory() {
        common::processes(2, || {
            let world = config().init().unwrap();
            for vendor in ["cuda", "rocm"] {
                let device_rank = DeviceRank::on(&world, &device(vendor, world.rank()));
                for len in [2, 100_000] {
                    let data = device_rank.put(&pattern(world.rank(), len));
                    let broadcast = || device_rank.enqueue(op::broadcast(data, data, 0));
                    let transfer = || {
                        device_rank
                            .enqueue([op::send(data, 1, 0), op::recv(data, 0, 0)][world.rank()]);
                    };
                    // The sender finds room, and has ended before the receiver starts.
                    for turn in 0..2 {
                        if turn == world.rank() {
                            let [collective, exchange] = [&broadcast as &dyn Fn(), &transfer]
                                .map(|call| traffic_of(&device_rank, call));
                            // A call reports its end, and a collective also its start.
                            assert_eq!((collective.host_loads, collective.host_stores), (0, 16));
                            assert_eq!((exchange.host_loads, exchange.host_stores), (0, 8));
                            // Nor does a rank poll its peer's memory.
                            assert_eq!(collective.peer_loads + exchange.peer_loads, 0);
                        }
                        world.barrier().unwrap();
                    }
                    assert!(data.get() == pattern(0, len));
                }
            }
        });
    }

    #[test]
    fn a_small_all_reduce_sends_each_peer_a_header_and_packets() {
        common::processes(4, || {
            let world = config().init().unwrap();
            let device_rank = DeviceRank::new(&world);
            let data = device_rank.put(&pattern(world.rank(), 2));
            let traffic =
                traffic_of(&device_rank, || device_rank.enqueue(op::all_reduce(data, data, Sum)));
            // Two stores of the header, one of the data with its flags, and one that frees a slot.
            assert_eq!((traffic.peer_loads, traffic.peer_stores), (0, 3 * (32 + 16 + 8)));
            assert_eq!(data.get(), summed(0..4, 2));
        });
    }

    #[test]
    fn the_setting_decides_how_processes_wait() {
        common::processes(2, || {
            for (setting, shares, is_one_launch) in [
                ("", false, true),
                ("", true, false),
                ("spin", true, true),
                ("yield", false, false),
            ] {
                let world = config().set("DEVICE_WAIT", setting).init().unwrap();
                let device = device("cuda", if shares { 0 } else { world.rank() });
                let device_rank = DeviceRank::on(&world, &device);
                let data = device_rank.put(&[1_u32]);
                let call = || device_rank.enqueue(op::all_reduce(data, data, Sum));
                assert_eq!(launches_of(&device_rank, call).0 == 1, is_one_launch, "{setting:?}");
                assert_eq!(data.get(), [2]);
            }
        });
    }

    /// How many times the progress thread sleeps in a while. A thread that yields is not counted.
    fn sleeps_of_the_progress_thread() -> u64 {
        let sleeps = || -> u64 {
            let statuses = fs::read_dir("/proc/self/task").unwrap().flatten();
            let mut statuses =
                statuses.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
            let status = statuses.find(|status| status.contains("oxccl-progress")).unwrap();
            let line =
                status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            line.unwrap().trim().parse().unwrap()
        };
        let before = sleeps();
        thread::sleep(Duration::from_millis(100));
        sleeps() - before
    }

    #[test]
    fn the_proxy_does_not_sleep_while_a_call_is_outstanding() {
        common::processes(2, || {
            for (route, config) in each_route().into_iter().enumerate() {
                let world = config.init().unwrap();
                let device_rank = DeviceRank::new(&world);
                if world.rank() == 0 {
                    device_rank.enqueue(op::barrier());
                    // Connecting may block it at first.
                    let has_settled = |_| (sleeps_of_the_progress_thread() == 0) == (route == 2);
                    assert!((0..100).any(has_settled), "on route {route}");
                }
                world.barrier().unwrap();
                if world.rank() == 1 {
                    device_rank.enqueue(op::barrier());
                }
                device_rank.finish().unwrap();
            }
        });
    }
}
