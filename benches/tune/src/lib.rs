//! The autotuner behind `oxccl tune`. It times every algorithm, protocol and chunk size on a
//! running job, and writes a tuning file.
//!
//! [`tune`] is the entry point, and reports a [`TuningResult`] for each collective and size.

#![forbid(unsafe_code)]

mod search;
mod timer;

mod links;

use oxccl::{Communicator, Error, Result};
use oxccl_abi::{Collective, Protocol};
use oxccl_select::TunedChoice;

/// The collectives that have more than one algorithm.
const TUNABLE: [Collective; 11] = [
    Collective::ALL_REDUCE,
    Collective::REDUCE,
    Collective::BROADCAST,
    Collective::ALL_GATHER,
    Collective::REDUCE_SCATTER,
    Collective::GATHER,
    Collective::SCATTER,
    Collective::ALL_TO_ALL,
    Collective::BARRIER,
    Collective::SCAN,
    Collective::EXSCAN,
];

/// The largest buffer that is measured.
const LARGEST: usize = 1 << 30;

/// The measured time of one algorithm, protocol and chunk size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The algorithm's name.
    pub algorithm: String,
    /// The protocol's name.
    pub protocol: &'static str,
    /// The chunk size: the most bytes that a step moves in one round.
    pub chunk_bytes: usize,
    /// Seconds per call on the slowest rank.
    pub seconds: f64,
}

/// The results for one collective at one size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TuningResult {
    /// The collective's name.
    pub collective: &'static str,
    /// Bytes of f32 in the larger buffer.
    pub bytes: usize,
    /// The choice that the communicator makes without tuning.
    pub automatic: Timing,
    /// What the simulator predicts for that choice, on the links as they were measured.
    pub simulated: Option<f64>,
    /// Everything that was tried, fastest first.
    pub tried: Vec<Timing>,
    /// The automatic choice's time divided by the fastest choice's time, as the median over the
    /// last stage's rounds.
    pub ratio: f64,
}

/// Measures this job's links, and then every algorithm, protocol and chunk for each of the named
/// `collectives` (all, if none is named) at each of the `sizes`, in bytes. `report` gets each
/// result as it comes. This is a collective, which every rank gives the same arguments.
///
/// It returns the text of a file for `OXCCL_TUNING_FILE`.
pub fn tune(
    world: &Communicator,
    collectives: &[&str],
    sizes: &[usize],
    mut report: impl FnMut(&TuningResult),
) -> Result<String> {
    let is_named = |c: Collective, name: &str| c.name().replace('_', "") == name.replace('_', "");
    if let Some(name) = collectives.iter().find(|name| !TUNABLE.iter().any(|&c| is_named(c, name)))
    {
        let known = TUNABLE.map(Collective::name).join(", ");
        return Err(Error::invalid(format!("tune: {name:?} is none of: {known}")));
    }
    if world.size() < 2 {
        return Err(Error::invalid("tune: there is nothing to measure with one rank"));
    }
    if let Some(bytes) = sizes.iter().find(|&&bytes| bytes > LARGEST) {
        return Err(Error::invalid(format!("tune: {bytes} bytes is over the limit of {LARGEST}")));
    }
    let world = world.duplicate_with_private_links()?;
    let mut table = links::measure(&world)?;
    let wanted = |&c: &Collective| {
        collectives.is_empty() || collectives.iter().any(|name| is_named(c, name))
    };
    for collective in TUNABLE.into_iter().filter(wanted) {
        for &bytes in if collective == Collective::BARRIER { &[0] } else { sizes } {
            let result = search::tune_call(&world, collective, bytes, &table)?;
            let Timing { algorithm, protocol, chunk_bytes, .. } = result.tried[0].clone();
            let protocol = Protocol::ALL.iter().copied().find(|known| known.name() == protocol);
            let bytes = result.bytes;
            let protocol = protocol.unwrap_or(Protocol::SIMPLE);
            table.winners.push(TunedChoice { collective, bytes, algorithm, protocol, chunk_bytes });
            report(&result);
        }
    }
    Ok(table.to_file())
}
