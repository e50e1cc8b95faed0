//! A rank runs out of memory or descriptors: every rank gets an error that names the limit.

use std::{env, fs};

use oxccl::{Communicator, Config, ErrorKind, Result, SharedBuffer, Sum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    common::{TestTransport, assert_all_passed, is_rank, outputs, ranks},
    support::{LARGE, assert_fails, assert_usable},
};

const MEBIBYTE: u64 = 1 << 20;

/// Runs `rank` in two processes, once with each of the `configs`.
fn in_processes(configs: &[Config], rank: impl FnOnce(&Communicator)) {
    if is_rank() {
        let config = &configs[env::var("CONFIG").unwrap().parse::<usize>().unwrap()];
        // A call that waited this out would fail with another kind of error.
        return rank(&config.clone().set("TIMEOUT", "20").init().unwrap());
    }
    for config in 0..configs.len() {
        let mut ranks = ranks(2, |_| Vec::new());
        for rank in &mut ranks {
            // With more arenas, glibc would allocate from address space that it reserved earlier.
            rank.env("CONFIG", config.to_string()).env("MALLOC_ARENA_MAX", "1");
            // A backtrace needs memory too.
            rank.env("RUST_BACKTRACE", "0");
        }
        assert_all_passed(&outputs(ranks));
    }
}

/// Makes a first call, and returns once both ranks have finished it: a rank that failed sooner
/// would fail its peer's first call too. They wait on another communicator, which the caller keeps
/// so that its memory is not freed under the limit.
fn warm_up(world: &Communicator) -> Communicator {
    let other = world.duplicate().unwrap();
    assert_usable(world);
    other.barrier().unwrap();
    other
}

/// Has `lower` take effect before either rank's first call on `world`, whose links the other rank's
/// progress thread would otherwise help to make in time.
fn before_any_link<T>(world: &Communicator, lower: impl FnOnce() -> T) -> T {
    let other = world.duplicate().unwrap();
    other.barrier().unwrap();
    let lowered = lower();
    other.barrier().unwrap();
    lowered
}

/// Lowers a limit of rank 1 until the result is dropped.
struct LoweredLimit(Resource, Option<u64>);

impl LoweredLimit {
    fn to(world: &Communicator, resource: Resource, value: u64) -> Self {
        let lowered = Self(resource, getrlimit(resource).current);
        if world.rank() == 1 {
            lowered.set(Some(value));
        }
        lowered
    }

    /// Leaves so many `mebibytes` beyond the use that `/proc/self/status` calls `field`.
    fn leaving_free(world: &Communicator, resource: Resource, field: &str, mebibytes: u64) -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let used = status.split_once(field).unwrap().1.split_whitespace().next().unwrap();
        Self::to(world, resource, used.parse::<u64>().unwrap() * 1024 + mebibytes * MEBIBYTE)
    }

    fn address_space(world: &Communicator, mebibytes: u64) -> Self {
        Self::leaving_free(world, Resource::As, "VmSize:", mebibytes)
    }

    fn set(&self, current: Option<u64>) {
        let mut limit = getrlimit(self.0);
        limit.current = current;
        setrlimit(self.0, limit).unwrap();
    }
}

/// Leaves rank 1 none of 100 descriptors free, until the result is dropped. The hard limit stays
/// there, since oxccl would raise a soft one.
fn use_all_descriptors(world: &Communicator) -> Vec<fs::File> {
    if world.rank() != 1 {
        return Vec::new();
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(100), maximum: Some(100) }).unwrap();
    std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect()
}

impl Drop for LoweredLimit {
    fn drop(&mut self) {
        self.set(self.1);
    }
}

/// Asserts that the call, or on a rank that had done its part the next one, fails with the `words`
/// and blames rank 1.
#[track_caller]
fn assert_exhausted<T>(world: &Communicator, outcome: Result<T>, words: &[&str]) {
    let error = assert_fails(outcome.and_then(|_| world.barrier()), ErrorKind::Exhausted, words);
    assert_eq!(error.rank(), Some(1), "{error}");
}

#[test]
fn no_room_for_a_pool_or_for_a_peers_fails_the_call() {
    in_processes(&[(); 2].map(|()| TestTransport::Both.config(false)), |world| {
        // A pool has 8 MiB, so 14 leave room for this rank's own and not for its peer's.
        let (spare, words) = match env::var("CONFIG").unwrap().as_str() {
            "0" => (4, "cannot make"),
            _ => (14, "cannot map"),
        };
        let _limit = before_any_link(world, || LoweredLimit::address_space(world, spare));
        assert_exhausted(world, world.barrier(), &[words, "shared memory", "ulimit -v"]);
    });
}

#[test]
fn no_room_for_blocks_fails_the_call() {
    in_processes(&[TestTransport::Socket.config(false)], |world| {
        let mut data = vec![1_u32; LARGE];
        let _other = warm_up(world);
        let _limit = LoweredLimit::address_space(world, 4);
        assert_exhausted(world, world.all_reduce_in_place(&mut data, Sum), &["ulimit -v"]);
    });
}

#[test]
fn no_room_for_scratch_fails_the_call() {
    in_processes(&[TestTransport::Both.config(false).set("ALGO", "reduce:halving")], |world| {
        let mut data = vec![1_u32; LARGE];
        let _other = warm_up(world);
        let _limit = LoweredLimit::leaving_free(world, Resource::Data, "VmData:", 3);
        let outcome = world.reduce_in_place(&mut data, Sum, 0);
        assert_exhausted(world, outcome, &["scratch", "ulimit -d"]);
    });
}

#[test]
fn a_limit_on_the_size_of_files_fails_the_call_and_raises_no_signal() {
    in_processes(&[TestTransport::Both.config(false)], |world| {
        let _limit = before_any_link(world, || LoweredLimit::to(world, Resource::Fsize, MEBIBYTE));
        assert_exhausted(world, world.barrier(), &["(ulimit -f) is 1048576 bytes"]);
    });
}

#[test]
fn no_descriptor_for_a_link_fails_the_call() {
    in_processes(
        &[TestTransport::Both, TestTransport::Socket].map(|it| it.config(false)),
        |world| {
            let _limit = before_any_link(world, || use_all_descriptors(world));
            assert_exhausted(world, world.barrier(), &["(ulimit -n) is 100"]);
        },
    );
}

#[test]
fn a_shared_link_that_could_not_be_made_fails_no_later_communicator() {
    in_processes(
        &[TestTransport::Both, TestTransport::Socket].map(|it| it.config(false)),
        |world| {
            assert_usable(world);
            let limit = use_all_descriptors(world);
            let first = world.duplicate().unwrap();
            world.barrier().unwrap();
            assert_exhausted(&first, first.barrier(), &["(ulimit -n) is 100"]);
            drop(limit);
            world.barrier().unwrap();
            assert_usable(&world.duplicate().unwrap());
        },
    );
}

#[test]
fn no_room_for_a_shared_buffer_is_an_error_and_none_for_a_peers_fails_the_call() {
    in_processes(&[TestTransport::Both.config(false)], |world| {
        let mut data = SharedBuffer::<u8>::zeroed(64 << 20).unwrap();
        let _other = warm_up(world);
        let _limit = LoweredLimit::address_space(world, 16);
        if world.rank() == 1 {
            let another = SharedBuffer::<u8>::zeroed(64 << 20).map(drop);
            assert_fails(another, ErrorKind::Exhausted, &["shared buffer", "ulimit -v"]);
        }
        // However little is sent, the peer maps the whole buffer.
        assert_exhausted(world, world.broadcast_in_place(&mut data[..LARGE], 0), &["ulimit -v"]);
    });
}

#[test]
fn no_room_to_receive_a_value_fails_the_call() {
    in_processes(
        &[TestTransport::Both, TestTransport::Socket].map(|it| it.config(false)),
        |world| {
            let value = "x".repeat(if world.rank() == 0 { 32 << 20 } else { 0 });
            let _other = warm_up(world);
            let _limit = LoweredLimit::address_space(world, 16);
            let outcome = match env::var("CONFIG").unwrap().as_str() {
                "0" => world.broadcast_value(Some(&value), 0).map(drop),
                _ => world.gather_values(&value, 1).map(drop),
            };
            assert_exhausted(world, outcome, &["rank 0's value", "ulimit -v"]);
        },
    );
}

#[test]
fn no_room_to_encode_or_decode_a_value_leaves_the_communicator_usable() {
    in_processes(&[TestTransport::Both.config(false)], |world| {
        let value = "x".repeat(32 << 20);
        let _other = warm_up(world);
        let limit = LoweredLimit::address_space(world, 16);
        let outcome = world.broadcast_value(Some(&value), 1).map(drop);
        assert_fails(outcome, ErrorKind::Exhausted, &["rank 1's value", "ulimit -v"]);
        drop(limit);

        // There is room for the bytes, and not for the string as well.
        let _limit = LoweredLimit::address_space(world, 48);
        let outcome = world.broadcast_value(Some(&value), 0).map(|got| got == value);
        match world.rank() {
            0 => assert_eq!(outcome, Ok(true)),
            _ => _ = assert_fails(outcome, ErrorKind::Exhausted, &["rank 0's value", "ulimit -v"]),
        }
        assert_usable(world);
    });
}
