//! What the tests with processes for ranks share.

use std::{env, fmt::Debug, str::FromStr};

use oxccl::{Communicator, Config, Error, Sum};

use crate::{
    common::ranks,
    processes::{RankProcesses, report_checkpoint},
    support::{TRANSPORTS, pattern, summed},
};

/// Starts `size` ranks over `TRANSPORTS[transport]`, which find `numbers` by [`given`].
pub(crate) fn start_ranks(
    size: usize,
    transport: usize,
    numbers: &[(&str, usize)],
) -> RankProcesses {
    let mut ranks = ranks(size, |_| Vec::new());
    for (name, number) in numbers.iter().chain([&("TRANSPORT", transport)]) {
        ranks.iter_mut().for_each(|rank| _ = rank.env(name, number.to_string()));
    }
    RankProcesses::start(ranks, &[])
}

pub(crate) fn given<T: FromStr<Err: Debug>>(name: &str) -> T {
    env::var(name).unwrap().parse().unwrap()
}

/// A rank's settings, in which silence kills nobody.
pub(crate) fn config() -> Config {
    TRANSPORTS[given::<usize>("TRANSPORT")].config(false).set("PEER_TIMEOUT", "0")
}

/// All-reduces `len` elements until a call fails, and asserts that its input is intact. It reaches
/// "work" after the first call, and "failure" after the last.
pub(crate) fn work_until_failure(world: &Communicator, len: usize) -> Result<(), Error> {
    let input = pattern(world.rank(), len);
    let mut output = vec![0; len];
    let sum = summed(0..world.size(), len);
    world.all_reduce(&input, &mut output, Sum).unwrap();
    report_checkpoint("work");
    loop {
        assert!(output == sum);
        if let Err(error) = world.all_reduce(&input, &mut output, Sum) {
            report_checkpoint("failure");
            assert!(input == pattern(world.rank(), len), "the input changed");
            return Err(error);
        }
    }
}
