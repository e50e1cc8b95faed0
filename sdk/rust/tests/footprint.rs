//! What calls cost in allocations and memory. Each rank is a process, so all of both are its own.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs, mem,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use common::TestTransport;
use oxccl::{Average, Communicator, Custom, Max, ScaledSum, SharedBuffer, Sum, bf16, op};
use oxccl_harness::common;
use rustix::process::{Resource, Rlimit, setrlimit};

/// Allocations on any thread but the one that keeps the job's heartbeats, and the test harness's.
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// Whether the main thread only runs the test harness, which allocates after 60 s to report a slow
/// test.
static MAIN_IS_HARNESS: AtomicBool = AtomicBool::new(false);
/// Bytes on the heap, and the most that there have been.
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

impl Counting {
    fn count(layout: Layout) {
        let mut name = [0_u8; 16];
        // SAFETY: the buffer has the 16 bytes that a thread's name may take.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        let is_harness = MAIN_IS_HARNESS.load(Relaxed) && is_main_thread();
        let is_counted = !(is_harness || name.starts_with(BOOTSTRAP_THREAD));
        ALLOCATIONS.fetch_add(usize::from(is_counted), Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
    }
}

fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

const BOOTSTRAP_THREAD: &[u8] = b"oxccl-bootstrap";

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::count(layout);
        // SAFETY: forwards the caller's guarantees to the system allocator.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: forwards the caller's guarantees to the system allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

/// Makes one call of each kind, on blocks of `count` elements.
fn calls(
    world: &Communicator,
    input: &[f32],
    output: &mut [f32],
    count: usize,
    owned: &mut Vec<f32>,
) {
    let rank = world.rank();
    let counts = [count; 3];
    let all = 3 * count;
    let block = &input[..count];
    let blocks = &input[..all];
    world.all_reduce(block, &mut output[..count], Sum).unwrap();
    world.all_reduce_in_place(&mut output[..count], ScaledSum(0.25)).unwrap();
    world.all_reduce(block, &mut output[..count], Custom::ordered(|a: f32, b: f32| a - b)).unwrap();
    world.reduce(block, &mut output[..count], Average, 1).unwrap();
    world.broadcast_in_place(&mut output[..count], 2).unwrap();
    world.all_gather(block, &mut output[..all]).unwrap();
    world.reduce_scatter_v(blocks, &mut output[..count], counts, Sum).unwrap();
    world.scan(block, &mut output[..count], Sum).unwrap();
    world.exscan_in_place(&mut output[..count], Sum).unwrap();
    world.gather_v(block, &mut output[..all], counts, 0).unwrap();
    world.scatter(blocks, &mut output[..count], 1).unwrap();
    world.all_to_all_in_place(&mut output[..all]).unwrap();
    world.send_recv(block, (rank + 1) % 3, &mut output[..count], (rank + 2) % 3, 0).unwrap();
    world.barrier().unwrap();
    world.broadcast_value(Some(&(count, 0.5)), 1).unwrap();
    world.reduce_values(&count, usize::wrapping_add, 2).unwrap();
    let request = world.start(op::all_reduce_in_place(std::mem::take(owned), Sum)).unwrap();
    *owned = request.wait().unwrap();
}

#[test]
fn a_repeated_call_allocates_nothing() {
    common::processes(3, || {
        MAIN_IS_HARNESS.store(!is_main_thread(), Relaxed);
        let clear =
            [TestTransport::Both, TestTransport::Shm, TestTransport::P2p, TestTransport::Socket];
        let clear = clear.into_iter().map(|transport| (transport, "0"));
        for (transport, encrypt) in clear.chain([(TestTransport::Socket, "1")]) {
            let world = transport.config(false).set("ENCRYPT", encrypt).init().unwrap();
            for count in [2, 256, 16_384, 300_000] {
                let private = vec![1.0; 3 * count];
                let shared = SharedBuffer::from_slice(&private).unwrap();
                let mut output = vec![0.0; 3 * count];
                let mut owned = vec![0.0; count];
                // A call that stalls for half a second writes to its peers, which does allocate,
                // and the answers may come during later calls. So this also says whether no rank
                // was that slow, in these rounds or in those before them.
                let mut was_slow = false;
                let mut reduction_seconds = 0.0_f64;
                let mut allocations = |rounds: usize, pause: Duration| {
                    let mut slowest = [reduction_seconds];
                    thread::sleep(pause);
                    let before = ALLOCATIONS.load(Relaxed);
                    for input in [&private[..], &shared[..]].into_iter().cycle().take(rounds) {
                        let start = Instant::now();
                        calls(&world, input, &mut output, count, &mut owned);
                        slowest[0] = slowest[0].max(start.elapsed().as_secs_f64());
                    }
                    let counted = ALLOCATIONS.load(Relaxed) - before;
                    let start = Instant::now();
                    world.all_reduce_in_place(&mut slowest, Max).unwrap();
                    reduction_seconds = start.elapsed().as_secs_f64();
                    let is_slow = slowest[0] >= 0.5;
                    (counted, !(mem::replace(&mut was_slow, is_slow) || is_slow))
                };
                let first = allocations(2, Duration::ZERO).0;
                assert!(first > 0, "the first calls build plans, so the count must see them");
                allocations(10, Duration::ZERO);
                // A link that has been idle between two calls has not stalled.
                let is_paused = matches!(transport, TestTransport::Socket);
                let pause = Duration::from_millis(if is_paused { 600 } else { 0 });
                let unstalled = (0..20).map(|_| allocations(20, pause)).find(|it| it.1);
                assert_eq!(unstalled.unwrap().0, 0, "{transport:?}, {count} elements");
            }
            world.barrier().unwrap();
        }
    });
}

/// The size of the shared memory that this process made, touched or not.
fn shared_bytes() -> usize {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_ours =
        |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:oxccl"));
    descriptors.filter(is_ours).map(|path| fs::metadata(path).unwrap().len() as usize).sum()
}

/// The most memory that a rank holds at once beside the user's buffers, over every kind of call.
fn footprint(transport: TestTransport, algorithm: &str, bytes: usize) -> (usize, usize) {
    let config = transport.config(false).set("ALGO", algorithm);
    let input = vec![bf16::ONE; bytes / 2];
    let mut output = vec![bf16::ONE; bytes / 2];
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let world = config.init().unwrap();
    let rank = world.rank();
    let size = world.size();
    let block = input.len() / size;
    world.all_reduce(&input, &mut output, Average).unwrap();
    world.all_reduce_in_place(&mut output, ScaledSum(bf16::ONE)).unwrap();
    world.reduce(&input, &mut output, Sum, 0).unwrap();
    world.reduce_scatter_in_place(&mut output, Average).unwrap();
    world.broadcast_in_place(&mut output, 1).unwrap();
    world.all_gather_in_place(&mut output).unwrap();
    world.gather(&input[..block], &mut output, 0).unwrap();
    world.scatter_in_place(&mut output, 0).unwrap();
    world.all_to_all_in_place(&mut output).unwrap();
    for distance in 1..size {
        let to = (rank + distance) % size;
        let from = (rank + size - distance) % size;
        world.send_recv(&input[..block], to, &mut output[..block], from, 0).unwrap();
    }
    let used = PEAK.load(Relaxed) - before + shared_bytes();
    world.barrier().unwrap();
    (used, world.links().len())
}

fn assert_bounded(transport: TestTransport, algorithm: &str, bytes: usize) {
    let (used, peers) = footprint(transport, algorithm, bytes);
    assert!(
        used < (32 << 20) + peers * (64 << 10),
        "{used} bytes on {transport:?} under {algorithm:?}"
    );
}

#[test]
fn a_ranks_own_buffers_do_not_grow_with_the_message() {
    common::processes(4, || {
        for transport in [TestTransport::Both, TestTransport::P2p, TestTransport::Socket] {
            for (algorithm, bytes) in
                [("", 96 << 20), ("ring", 48 << 20), ("circulant", 1 << 20), ("doubling", 48 << 20)]
            {
                assert_bounded(transport, algorithm, bytes);
            }
        }
    });
}

#[test]
fn a_ranks_own_buffers_grow_little_with_its_peers() {
    common::processes(32, || {
        for transport in [TestTransport::Both, TestTransport::P2p, TestTransport::Socket] {
            assert_bounded(transport, "twoshot", 8 << 20);
        }
    });
}

#[test]
fn a_peer_on_a_network_that_gets_both_kinds_of_call_costs_under_64_kib() {
    const SIZE: usize = 8;
    common::processes(SIZE, || {
        let world =
            TestTransport::Socket.config(false).set("ALGO", "alltoall:pairwise").init().unwrap();
        let rank = world.rank();
        let mut data = [0_u8; 4096 * SIZE];
        let mut held_after_talking_to_all = |world: &Communicator| {
            world.all_to_all_in_place(&mut data).unwrap();
            for distance in 1..SIZE {
                let to = (rank + distance) % SIZE;
                let from = (rank + SIZE - distance) % SIZE;
                world.send_recv(&[1_u8; 4096], to, &mut data[..4096], from, 0).unwrap();
            }
            LIVE.load(Relaxed)
        };
        // What the job's first communicator costs includes the job's own connections.
        held_after_talking_to_all(&world);
        let private = world.duplicate_with_private_links().unwrap();
        // The second makes the shared links.
        for copy in &[private, world.duplicate().unwrap()] {
            let before = LIVE.load(Relaxed);
            let each = (held_after_talking_to_all(copy) - before) / (SIZE - 1);
            world.barrier().unwrap();
            assert!(each < 64 << 10, "{each} bytes");
        }
    });
}

/// Uses a communicator of 4 ranks as a program might. With `count` elements a block, its caches
/// and scratch are worth freeing.
fn use_in_several_ways(ranks: &Communicator, count: usize) {
    let rank = ranks.rank();
    let mut data = vec![1_u32; 4 * count];
    ranks.all_reduce_in_place(&mut data, Sum).unwrap();
    assert!(data.iter().all(|&sum| sum == 4));
    ranks.reduce_scatter_in_place(&mut data, Sum).unwrap();
    ranks.broadcast_in_place(&mut data[..1], 3).unwrap();
    let mut got = [0];
    ranks.send_recv(&[rank], (rank + 1) % 4, &mut got, (rank + 3) % 4, 0).unwrap();
    assert_eq!(got, [(rank + 3) % 4]);
}

#[test]
fn ten_thousand_used_communicators_take_16_kib_each_at_most_and_no_descriptor() {
    const COMMUNICATORS: usize = 10_000;
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    common::processes(4, || {
        let limit = Rlimit { current: Some(1024), maximum: Some(1024) };
        setrlimit(Resource::Nofile, limit).unwrap();
        for transport in [TestTransport::Both, TestTransport::Socket] {
            let world = transport.config(false).init().unwrap();
            // The first makes the shared links, and the split has the parent make its own.
            let first = world.split(Some(0), 0).unwrap().unwrap();
            first.all_to_all_in_place(&mut [0_u8; 4]).unwrap();
            world.barrier().unwrap();
            let bytes_before = LIVE.load(Relaxed) + shared_bytes();
            let descriptors_before = descriptors();
            let start = Instant::now();
            let make = |number: usize| {
                let ranks = match number % 3 {
                    0 => world.duplicate().unwrap(),
                    1 => world.subset(&[2, 3, 0, 1]).unwrap(),
                    _ => first.split(Some(0), 0).unwrap().unwrap(),
                };
                use_in_several_ways(&ranks, if number.is_multiple_of(50) { 20_000 } else { 1 });
                ranks
            };
            let all = Vec::from_iter((0..COMMUNICATORS).map(make));
            all.iter().for_each(|ranks| ranks.barrier().unwrap());
            let each = (LIVE.load(Relaxed) + shared_bytes() - bytes_before) / COMMUNICATORS;
            // Those that there are belong to `first`, which its splits have made busy.
            let more_descriptors = descriptors().saturating_sub(descriptors_before);
            let used = start.elapsed();
            world.barrier().unwrap();
            drop(all);
            let dropped = start.elapsed() - used;
            println!("{transport:?}: {each} bytes each, {more_descriptors} more descriptors");
            println!("made and used in {used:?}, dropped in {dropped:?}");
            assert!(each <= 16 << 10, "{each} bytes each over {transport:?}");
            assert!(more_descriptors <= 16, "{more_descriptors} descriptors over {transport:?}");
        }
    });
}

/// Queues keep the room that they once needed, which may be this much more in a later round.
const ROOM_KEPT: usize = 4 << 10;

/// How much higher the heap stands after rounds 36 to 40 of `work` than after rounds 6 to 10. Each
/// is the lowest of its five, since other threads may have yet to free what a round used.
fn lasting_growth(work: &dyn Fn()) -> usize {
    let levels: [usize; 40] = std::array::from_fn(|_| {
        work();
        LIVE.load(Relaxed)
    });
    let [early, late] = [5, 35].map(|first| *levels[first..first + 5].iter().min().unwrap());
    late.saturating_sub(early)
}

#[test]
fn jobs_and_communicators_leave_no_memory_behind() {
    let jobs = |times: usize| {
        for transport in
            [TestTransport::Both, TestTransport::Socket].into_iter().cycle().take(times)
        {
            common::threads(&transport.config(false), 3, |world| {
                let other = world.duplicate().unwrap();
                other.start(op::all_reduce_in_place(vec![0; 10_000], Sum)).unwrap().wait().unwrap();
                world.barrier().unwrap();
                other.abort();
                other.shrink(&[]).unwrap().barrier().unwrap();
            });
        }
    };
    let children = |world: &Communicator, times: usize| {
        (0..times).for_each(|_| world.duplicate().unwrap().shrink(&[]).unwrap().barrier().unwrap());
        world.barrier().unwrap();
    };
    let assert_level = |work: &dyn Fn()| {
        let bytes = lasting_growth(work);
        assert!(bytes < ROOM_KEPT, "the heap grew by {bytes} bytes");
    };
    common::processes(1, || {
        // A word for each job, in a vector that seldom grows, is a leak that must show.
        let leaked = std::cell::RefCell::new(Vec::new());
        assert!(lasting_growth(&|| leaked.borrow_mut().extend([0_u64; 30])) >= ROOM_KEPT);
        assert_level(&|| jobs(10));
        let ranks = common::config().threads(2).unwrap();
        assert_level(&|| {
            std::thread::scope(|scope| {
                ranks.iter().for_each(|r| _ = scope.spawn(|| children(r, 50)))
            });
        });
    });
}
