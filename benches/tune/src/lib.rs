//! Measures every way of running each collective on a job, for `oxccl tune`.

#![forbid(unsafe_code)]

mod bench;
mod contest;

mod links;

use oxccl::{Communicator, Error, Result};
use oxccl_abi::{Collective, Protocol};
use oxccl_select::TunedChoice;

/// The collectives that more than one algorithm serves.
const CONTESTED: [Collective; 9] = [
    Collective::ALL_REDUCE,
    Collective::REDUCE,
    Collective::BROADCAST,
    Collective::ALL_GATHER,
    Collective::REDUCE_SCATTER,
    Collective::GATHER,
    Collective::SCATTER,
    Collective::ALL_TO_ALL,
    Collective::BARRIER,
];

/// The largest buffer that is measured.
const LARGEST: usize = 1 << 30;

/// How one way of running a call did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The algorithm's name.
    pub algorithm: String,
    /// The protocol's name.
    pub protocol: &'static str,
    /// The most that a step moved in a round.
    pub chunk_bytes: usize,
    /// Seconds a call on the slowest rank.
    pub seconds: f64,
}

/// How the ways of running one collective did at one size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trial {
    /// The collective's name.
    pub collective: &'static str,
    /// Bytes of f32 in the larger buffer.
    pub bytes: usize,
    /// What the communicator's settings choose.
    pub automatic: Timing,
    /// What the simulator predicts for that choice, on the links as they were measured.
    pub simulated: Option<f64>,
    /// Everything that was tried, fastest first.
    pub tried: Vec<Timing>,
    /// The automatic choice's time over the fastest's: the median over the rounds of their final.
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
    mut report: impl FnMut(&Trial),
) -> Result<String> {
    let is_named = |c: Collective, name: &str| c.name().replace('_', "") == name.replace('_', "");
    if let Some(name) =
        collectives.iter().find(|name| !CONTESTED.iter().any(|&c| is_named(c, name)))
    {
        let known = CONTESTED.map(Collective::name).join(", ");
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
    for collective in CONTESTED.into_iter().filter(wanted) {
        for &bytes in if collective == Collective::BARRIER { &[0] } else { sizes } {
            let trial = contest::hold(&world, collective, bytes, &table)?;
            let Timing { algorithm, protocol, chunk_bytes, .. } = trial.tried[0].clone();
            let protocol = Protocol::ALL.iter().copied().find(|known| known.name() == protocol);
            let (bytes, protocol) = (trial.bytes, protocol.unwrap_or(Protocol::SIMPLE));
            table.winners.push(TunedChoice { collective, bytes, algorithm, protocol, chunk_bytes });
            report(&trial);
        }
    }
    Ok(table.to_file())
}
