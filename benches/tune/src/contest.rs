//! Finds the fastest way of running one call. The ways take short turns, since a machine's speed
//! drifts, and all ranks see the same times, so all drop the same losers.
//!
//! Heats drop the slow ways, and a run-off ranks the best few. Its winner then meets the automatic
//! choice in a final of fresh turns: the best of many noisy times is partly luck.

use oxccl::{Communicator, Error, ErrorKind, Result};
use oxccl_abi::{BUFFERED_BYTES, Call, Collective, DataType, Protocol};
use oxccl_inspect::simulate;
use oxccl_perf::median;
use oxccl_select::{Choice, Chooser, PlanError, PlanTarget, TuningTable};

use super::{
    Timing, Trial,
    bench::{Bench, REWRITE_FROM},
};

/// Rounds in each stage, and the ways that the run-off has beside the automatic choice.
const HEATS: usize = 3;
const RUN_OFF: usize = 7;
const FINAL: usize = 11;
const RIVALS: usize = 4;
/// Seconds to aim for in a turn.
const TURN: f64 = 4e-3;
/// A way is not tried if it predicts this many times the best prediction, and leaves the heats once
/// its best turn is this many times the best of all.
const HOPELESS: f64 = 12.0;
const BEATEN: f64 = 2.5;
/// The most ranks whose plans are simulated.
const SIMULATED_RANKS: usize = 256;

#[derive(Clone)]
struct Entrant {
    choice: Choice,
    /// Seconds a call in each turn of the latest stage that it ran in.
    times: Vec<f64>,
}

impl Entrant {
    fn best(&self) -> f64 {
        self.times.iter().copied().fold(f64::INFINITY, f64::min)
    }

    /// The other's time over its own: the median over the rounds of a stage that both ran in.
    fn lead_over(&self, other: &Self) -> f64 {
        let ratios = other.times.iter().zip(&self.times).map(|(other, own)| other / own);
        median(&Vec::from_iter(ratios)).expect("both have run")
    }
}

fn calls_in_a_turn(seconds: f64) -> usize {
    (TURN / seconds).clamp(2.0, 5000.0) as usize
}

/// The automatic choice, and then every other that could differ from it.
fn ways(
    chooser: &Chooser,
    call: &Call<'_>,
    target: &PlanTarget<'_>,
) -> std::result::Result<Vec<Choice>, PlanError> {
    let (mut ways, bytes) = (vec![chooser.choose(call, target)?], call.bytes(target.facts.size()));
    let mut all = chooser.candidates(call, target)?;
    // A winner counts as named by the user, so a wrong algorithm must not get the chance to win.
    all.retain(|choice| chooser.may_run(choice, call, target));
    let least = all.iter().map(|choice| choice.seconds).fold(f64::INFINITY, f64::min);
    let protocols_differ = (BUFFERED_BYTES + 1..REWRITE_FROM).contains(&bytes);
    for choice in all.into_iter().filter(|choice| choice.seconds <= least * HOPELESS) {
        let framed =
            protocols_differ.then(|| Choice { protocol: Protocol::LL128, ..choice.clone() });
        for way in framed.into_iter().chain([choice]) {
            // An algorithm that predicts the same for two chunks has no use for the difference.
            let is_listed = ways.iter().any(|listed| {
                (listed.algorithm, listed.seconds) == (way.algorithm, way.seconds)
                    && (listed.protocol == way.protocol || !protocols_differ)
            });
            if !is_listed {
                ways.push(way);
            }
        }
    }
    Ok(ways)
}

fn heats(bench: &mut Bench<'_>, ways: Vec<Choice>) -> Result<Vec<Entrant>> {
    let mut entrants = Vec::new();
    for choice in ways {
        // This makes the links, and says how many calls fill a turn.
        let calls = calls_in_a_turn(bench.turn(&choice, 1)?);
        entrants.push(Entrant { times: vec![bench.turn(&choice, calls)?], choice });
    }
    for _ in 1..HEATS {
        let lead = entrants.iter().map(Entrant::best).fold(f64::INFINITY, f64::min);
        for entrant in entrants.iter_mut().filter(|entrant| entrant.best() <= lead * BEATEN) {
            entrant.times.push(bench.turn(&entrant.choice, calls_in_a_turn(entrant.best()))?);
        }
    }
    Ok(entrants)
}

/// Times the `entrants` afresh, on the same calls and in an order that turns round.
fn race(bench: &mut Bench<'_>, entrants: &mut [Entrant], rounds: usize) -> Result<()> {
    let calls = calls_in_a_turn(entrants[0].best()).next_multiple_of(bench.roots());
    entrants.iter_mut().for_each(|entrant| entrant.times.clear());
    for round in 0..rounds {
        for turn in 0..entrants.len() {
            let entrant = &mut entrants[(round + turn) % entrants.len()];
            entrant.times.push(bench.turn(&entrant.choice, calls)?);
        }
    }
    Ok(())
}

pub(crate) fn hold(
    world: &Communicator,
    collective: Collective,
    bytes: usize,
    links: &TuningTable,
) -> Result<Trial> {
    let mut call = Call::new(collective, DataType::F32, 1);
    call.count = bytes.div_ceil(call.bytes(world.size()));
    let planner = world.planner();
    let (chooser, target) = (&planner.chooser, planner.target());
    let ways = ways(chooser, &call, &target).map_err(|why| Error::new(ErrorKind::Plugin, why))?;

    // The automatic choice stays first until the final is over.
    let mut bench = Bench::new(world, call)?;
    let mut ranked = heats(&mut bench, ways)?;
    ranked[1..].sort_by(|a, b| a.best().total_cmp(&b.best()));
    let (runners, finalists) = (ranked.len().min(1 + RIVALS), ranked.len().min(2));
    race(&mut bench, &mut ranked[..runners], RUN_OFF)?;
    let pace = ranked[0].clone();
    ranked[1..runners].sort_by(|a, b| b.lead_over(&pace).total_cmp(&a.lead_over(&pace)));
    race(&mut bench, &mut ranked[..finalists], FINAL)?;
    let automatic = ranked[0].clone();
    if ranked[finalists - 1].lead_over(&automatic) > 1.0 {
        ranked.swap(0, 1);
    }

    let timing = |Entrant { choice, times }: &Entrant| Timing {
        algorithm: chooser.name(choice).into(),
        protocol: choice.protocol.name(),
        chunk_bytes: choice.chunk_bytes,
        seconds: median(times).expect("every way has run"),
    };
    let mut measured = target.facts;
    measured.near = links.memory.or(links.loopback).unwrap_or(measured.near);
    measured.far = links.network.unwrap_or(measured.far);
    let plan_of =
        |rank| chooser.plan(&automatic.choice, &call, &target, rank).map_err(|why| why.to_string());
    let simulation =
        (world.size() <= SIMULATED_RANKS).then(|| simulate(&call, &measured, &[], plan_of).ok());
    Ok(Trial {
        collective: collective.name(),
        bytes: call.bytes(world.size()),
        automatic: timing(&automatic),
        simulated: simulation.flatten().map(|simulation| simulation.seconds),
        ratio: ranked[0].lead_over(&automatic),
        tried: ranked.iter().map(timing).collect(),
    })
}
