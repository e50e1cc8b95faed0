//! The collective suite on each route, with proof that the route carried it.

use oxccl::{
    Communicator, Config, Sum, bf16,
    device::{Route, op},
};

use crate::{
    common::{self, ALGORITHMS},
    device_rank::{self, DeviceRank, config, device, small_fifos, vendor},
    suite::{self, CaseSelection, TestRank},
};

/// Every case, each at one size.
pub(crate) fn whole(seed: usize) -> CaseSelection {
    part(0, 1, seed)
}

/// One in `of` of the cases. `OXCCL_TEST_FULL=1` makes it all of them, at every size.
pub(crate) fn part(turn: usize, of: usize, seed: usize) -> CaseSelection {
    let is_full = std::env::var_os("OXCCL_TEST_FULL").is_some();
    let of = if is_full { 1 } else { of };
    CaseSelection { part: turn % of, of, every_size: is_full, seed }
}

/// Runs the suite, and asserts that messages to each peer took the `expected` route and no other.
pub(crate) fn run(
    device_rank: &DeviceRank,
    share: CaseSelection,
    expected: impl Fn(usize) -> Route,
) {
    suite::run_on(device_rank, share);
    // Whichever cases ran, this sends something large to every peer.
    let counts = vec![10_000; device_rank.size()];
    let data = device_rank.put(&vec![0_u32; 10_000 * device_rank.size()]);
    device_rank.enqueue(op::all_to_all_v(data, data, &counts, &counts));
    device_rank.finish().unwrap();
    for peer in (0..device_rank.size()).filter(|&peer| peer != device_rank.rank()) {
        let route = expected(peer);
        assert_eq!(device_rank.ranks.route(peer), Some(route), "to rank {peer}");
        // The stream is done once the proxy has the message, which may be before a link does.
        let carried = || {
            let links = device_rank.ranks.links().into_iter().find(|link| link.peer == peer);
            let sent = links.map(|link| link.sent).unwrap_or_default();
            (sent.staged + sent.read + sent.mapped + sent.network > 0, sent.device > 0)
        };
        let wanted = (matches!(route, Route::Proxied | Route::Network), route == Route::Network);
        let start = std::time::Instant::now();
        while carried() != wanted && start.elapsed().as_secs() < 10 {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        assert_eq!(carried(), wanted, "to rank {peer}: {:?}", device_rank.ranks.links());
    }
}

/// The part in [`run`] of a rank in host memory.
pub(crate) fn run_on_host(world: &Communicator, share: CaseSelection) {
    let ranks = world.on_host().unwrap();
    suite::run(&ranks, share);
    let counts = vec![10_000; ranks.size()];
    ranks.all_to_all_v_in_place(&mut vec![0_u32; 10_000 * ranks.size()], counts).unwrap();
}

/// Mapped where the devices can reach each other, as one always can itself.
pub(crate) fn nearest(device_rank: &DeviceRank, peer: usize) -> Route {
    let is_alone = *device_rank.ranks.device() == device(&vendor(), peer);
    device_rank
        .ranks
        .route(peer)
        .filter(|&route| route == Route::Staged && !is_alone)
        .unwrap_or(Route::Mapped)
}

fn spread_over_devices(size: usize, share: CaseSelection) {
    common::processes(size, || {
        let device_rank = DeviceRank::new(&config().init().unwrap());
        run(&device_rank, share, |peer| nearest(&device_rank, peer));
    });
}

#[test]
fn one_rank() {
    spread_over_devices(1, whole(1));
}

#[test]
fn two_processes() {
    spread_over_devices(2, whole(2));
}

#[test]
fn four_processes() {
    spread_over_devices(4, part(0, 3, 3));
}

fn on_one_device(config: Config, share: CaseSelection, route: Route) {
    common::processes(3, || {
        let world = small_fifos(config).init().unwrap();
        run(&DeviceRank::on(&world, &device(&vendor(), 0)), share, |_| route);
    });
}

#[test]
fn processes_that_share_a_device_map_it() {
    on_one_device(config(), whole(4), Route::Mapped);
}

#[test]
fn without_shared_memory_they_still_do() {
    on_one_device(config().set("SHM_DISABLE", "1"), part(0, 11, 5), Route::Mapped);
}

#[test]
fn without_peer_access_they_stage() {
    on_one_device(config().set("P2P_DISABLE", "1"), whole(6), Route::Staged);
}

#[test]
fn without_either_they_use_the_proxy() {
    let config = config().set("P2P_DISABLE", "1").set("SHM_DISABLE", "1").set("PROTO", "LL");
    on_one_device(config, whole(7), Route::Proxied);
}

#[test]
fn processes_that_share_a_device_can_spin_on_each_route() {
    common::processes(2, || {
        let routes = [Route::Mapped, Route::Staged, Route::Proxied];
        for (turn, (config, route)) in device_rank::each_route().into_iter().zip(routes).enumerate()
        {
            let world = config.set("DEVICE_WAIT", "spin").init().unwrap();
            run(&DeviceRank::on(&world, &device(&vendor(), 0)), part(turn, 3, 10), |_| route);
        }
    });
}

#[test]
fn ranks_in_host_memory_join_in() {
    common::processes(3, || {
        let world = small_fifos(config()).init().unwrap();
        if world.rank() == 1 {
            return run_on_host(&world, part(1, 3, 8));
        }
        let route = |peer| if peer == 1 { Route::Proxied } else { Route::Mapped };
        run(&DeviceRank::on(&world, &device(&vendor(), 0)), part(1, 3, 8), route);
    });
}

#[test]
fn threads_of_one_process() {
    device_rank::threads(&[config()], 3, |_, device_rank| {
        run(device_rank, part(2, 3, 9), |peer| nearest(device_rank, peer));
    });
}

#[test]
fn each_algorithm_in_many_small_rounds() {
    common::processes(5, || {
        for (turn, algorithm) in ALGORITHMS.into_iter().enumerate() {
            let config = device_rank::each_route()[turn % 3].clone().set("CHUNK_BYTES", "32768");
            let device_rank = DeviceRank::new(&config.set("ALGO", algorithm).init().unwrap());
            let used = suite::run_as::<bf16>(&device_rank, part(0, 1, turn));
            assert!(used.contains(algorithm), "{algorithm} never ran: {used:?}");
        }
    });
}

/// Elements whose sum depends on the order in which they are added.
pub(crate) fn awkward(rank: usize, len: usize) -> Vec<f32> {
    let element =
        |index| suite::hash(rank, index) as i16 as f32 * 1.1_f32.powi((index + rank) as i32 % 97);
    (0..len).map(element).collect()
}

#[test]
fn large_calls_merge_rounds_and_keep_the_reproducible_bits() {
    common::processes(3, || {
        let world = config().set("REPRODUCIBLE", "1").init().unwrap();
        let device_rank = DeviceRank::new(&world);
        let mut expected = awkward(world.rank(), 6_000_001);
        let narrow: Vec<bf16> = expected.iter().map(|&value| bf16::from_f32(value)).collect();
        let wide = device_rank.put(&expected);
        let half = device_rank.put(&narrow);
        let mut narrow = narrow;
        let scaled = oxccl::ScaledSum(bf16::from_f32(0.3 + world.rank() as f32));
        device_rank.enqueue(op::all_reduce(wide, wide, Sum));
        device_rank.enqueue(op::all_reduce(half, half, scaled));
        world.all_reduce_in_place(&mut expected, Sum).unwrap();
        world.all_reduce_in_place(&mut narrow, scaled).unwrap();
        assert!(wide.get() == expected && half.get() == narrow);
        device_rank.finish().unwrap();
    });
}
