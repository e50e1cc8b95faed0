//! What the tests of the API and of faults share.

use std::{
    fmt::Debug,
    sync::{Condvar, Mutex},
    time::Duration,
};

use oxccl::{Communicator, Error, ErrorKind, Sum};

use crate::common::{Transport, threads};

/// One transport for each way that large messages move: read in place, staged, and over TCP.
pub const TRANSPORTS: [Transport; 3] = [Transport::Both, Transport::Shm, Transport::Socket];

/// More 4-byte elements than any link buffers.
pub const LARGE: usize = 1 << 20;

/// Runs `rank` on each of `size` threads, once over each of [`TRANSPORTS`].
pub fn everywhere(size: usize, rank: impl Fn(Communicator) + Sync) {
    with_latch(size, |world, _| rank(world));
}

/// As [`everywhere`], with a new latch for each job.
pub fn with_latch(size: usize, rank: impl Fn(Communicator, &Latch) + Sync) {
    for transport in TRANSPORTS {
        println!("{size} ranks over {transport:?}");
        let latch = Latch::default();
        threads(&transport.config(false), size, |world| rank(world, &latch));
    }
}

/// Lets threads wait for each other outside the library. A wait that does not end is a panic.
#[derive(Default)]
pub struct Latch(Mutex<usize>, Condvar);

impl Latch {
    pub fn signal(&self) {
        *self.0.lock().unwrap() += 1;
        self.1.notify_all();
    }

    /// Waits until there have been `signals` in all.
    pub fn wait(&self, signals: usize) {
        let (count, limit) = (self.0.lock().unwrap(), Duration::from_secs(30));
        let count = *self.1.wait_timeout_while(count, limit, |count| *count < signals).unwrap().0;
        assert!(count >= signals, "{count} of {signals} signals came");
    }
}

/// `len` numbers that differ with their place and with `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u32> {
    (0..len).map(|i| (seed * 100_003 + i % 65_521) as u32).collect()
}

/// The sum of the patterns of `seeds`.
pub fn summed(seeds: impl IntoIterator<Item = usize>, len: usize) -> Vec<u32> {
    let add = |sum: Vec<u32>, seed| {
        sum.iter().zip(pattern(seed, len)).map(|(a, b)| a.wrapping_add(b)).collect()
    };
    seeds.into_iter().fold(vec![0; len], add)
}

/// Asserts that a collective gives the right answer.
#[track_caller]
pub fn assert_usable(world: &Communicator) {
    let mut data = pattern(world.rank(), 5);
    world.all_reduce_in_place(&mut data, Sum).unwrap();
    assert_eq!(data, summed(0..world.size(), 5));
}

/// Asserts that `outcome` is an error of this kind whose text has all the `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(
    outcome: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) -> Error {
    let error = outcome.map_err(Into::into).expect_err("the call must fail");
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}

/// A tuning file for `ranks` in which `algorithm` wins every small all-reduce.
pub fn tuning_file(ranks: usize, algorithm: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = format!(
        r#"{{"oxccl_tuning": 1, "ranks": {ranks}, "hosts": 1, "shared_memory": true,
            "links": {{"memory": null, "loopback": null, "network": null}},
            "winners": [{{"collective": "all_reduce", "bytes": 4, "algorithm": "{algorithm}",
                          "protocol": "Simple", "chunk_bytes": 65536}}]}}"#
    );
    std::fs::write(&file, text).unwrap();
    file
}
