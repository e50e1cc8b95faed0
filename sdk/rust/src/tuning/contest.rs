//! Times every way of running one call. The ways take short turns, since a machine's speed drifts,
//! and all ranks see the same times, so all drop the same losers.

use std::time::{Duration, Instant};

use oxccl_abi::{BUFFERED_BYTES, Call, Collective, DataType, Facts, Protocol};
use oxccl_plan::{Choice, Chooser, Layout, Table, simulate};

use super::{Timing, Trial, median};
use crate::{Communicator, Error, ErrorKind, Max, Result, Sum};

const ROUNDS: usize = 9;
/// Seconds to aim for in a turn.
const TURN: f64 = 4e-3;
/// From this size up the input is rewritten before each call: an untouched one flatters shared memory.
const REWRITE_FROM: usize = 32 << 10;
/// A way is not tried if it predicts this many times the best prediction, and is dropped once its
/// best turn is this many times the best of all.
const HOPELESS: f64 = 12.0;
const BEATEN: f64 = 1.4;
/// The most ranks whose plans are simulated.
const SIMULATED_RANKS: usize = 256;

struct Entrant {
    choice: Choice,
    times: Vec<f64>,
}

impl Entrant {
    fn best(&self) -> f64 {
        self.times.iter().copied().fold(f64::INFINITY, f64::min)
    }
}

/// The automatic choice, and then every other that could differ from it.
fn ways(
    chooser: &Chooser,
    call: &Call<'_>,
    facts: &Facts<'_>,
) -> std::result::Result<Vec<Choice>, String> {
    let (mut ways, bytes) = (vec![chooser.choose(call, facts)?], call.bytes(facts.size()));
    let all = chooser.candidates(call, facts)?;
    let least = all.iter().map(|choice| choice.seconds).fold(f64::INFINITY, f64::min);
    for choice in all.into_iter().filter(|choice| choice.seconds <= least * HOPELESS) {
        // An algorithm that predicts the same for two chunks has no use for the difference.
        if ways.iter().any(|way| way.algorithm == choice.algorithm && way.seconds == choice.seconds)
        {
            continue;
        }
        if (BUFFERED_BYTES + 1..REWRITE_FROM).contains(&bytes) {
            ways.push(Choice { protocol: Protocol::LL128, ..choice.clone() });
        }
        ways.push(choice);
    }
    Ok(ways)
}

pub(super) fn hold(
    world: &Communicator,
    collective: Collective,
    bytes: usize,
    links: &Table,
) -> Result<Trial> {
    let mut call = Call::new(collective, DataType::F32, 1);
    call.count = bytes.div_ceil(call.bytes(world.size()));
    let setup = world.shared.driver.take().engine.setup().clone();
    let (chooser, facts) = (&setup.parts.chooser, setup.facts());
    let ways = ways(chooser, &call, &facts).map_err(|why| Error::new(ErrorKind::Plugin, why))?;
    let mut entrants: Vec<_> =
        ways.into_iter().map(|choice| Entrant { choice, times: Vec::new() }).collect();

    // As the root, a rank has its largest buffers.
    let layout = Layout::new(&call, 0, world.size());
    let mut bench = Bench {
        world,
        call,
        input: vec![1.0; layout.input_len()],
        output: vec![1.0; layout.output_len()],
    };
    for round in 0..ROUNDS {
        let lead = entrants.iter().map(Entrant::best).fold(f64::INFINITY, f64::min);
        for (index, entrant) in entrants.iter_mut().enumerate() {
            let is_out = entrant.best() > lead * if round < 2 { 2.0 * BEATEN } else { BEATEN };
            if entrant.times.len() == round && (index == 0 || !is_out) {
                if round == 0 {
                    // This makes the links, and says how many calls fill a turn.
                    entrant.choice.seconds = bench.turn(&entrant.choice, 1)?;
                }
                let calls = (TURN / entrant.best().min(entrant.choice.seconds)).clamp(2.0, 5000.0);
                entrant.times.push(bench.turn(&entrant.choice, calls as usize)?);
            }
        }
    }

    let timing = |Entrant { choice, times }: &Entrant| Timing {
        algorithm: chooser.name(choice).into(),
        protocol: choice.protocol.name(),
        chunk_bytes: choice.chunk_bytes,
        seconds: median(times.clone()),
    };
    let automatic = &entrants[0];
    let lead_over_automatic = |entrant: &Entrant| {
        median(automatic.times.iter().zip(&entrant.times).map(|(a, b)| a / b).collect())
    };
    let mut ranked: Vec<&Entrant> = entrants.iter().collect();
    ranked.sort_by(|a, b| {
        b.times
            .len()
            .cmp(&a.times.len())
            .then(lead_over_automatic(b).total_cmp(&lead_over_automatic(a)))
    });

    let mut measured = facts;
    measured.near = links.memory.or(links.loopback).unwrap_or(facts.near);
    measured.far = links.network.unwrap_or(facts.far);
    let plan_of = |rank| chooser.plan(&automatic.choice, &call, &facts, rank);
    let simulation =
        (world.size() <= SIMULATED_RANKS).then(|| simulate(&call, &measured, &[], plan_of).ok());
    Ok(Trial {
        collective: collective.name(),
        bytes: call.bytes(world.size()),
        automatic: timing(automatic),
        simulated: simulation.flatten().map(|simulation| simulation.seconds),
        ratio: lead_over_automatic(ranked[0]),
        tried: ranked.into_iter().map(timing).collect(),
    })
}

struct Bench<'a> {
    world: &'a Communicator,
    call: Call<'static>,
    input: Vec<f32>,
    output: Vec<f32>,
}

impl Bench<'_> {
    /// The slowest rank's seconds a call, over `calls` calls with a root that moves.
    fn turn(&mut self, choice: &Choice, calls: usize) -> Result<f64> {
        let (world, collective) = (self.world, self.call.collective);
        let roots = if collective.is_rooted() { world.size().min(4) } else { 1 };
        world.shared.driver.take().engine.impose(Some((collective, choice.clone())));
        // Long calls hide the building of their plans; short ones need it done first.
        if calls != 2 {
            (0..roots.min(calls)).try_for_each(|root| self.call(root))?;
        }
        let batch = if self.call.bytes(world.size()) < REWRITE_FROM { calls } else { 1 };
        let mut spent = Duration::ZERO;
        for first in (0..calls).step_by(batch) {
            self.input.fill(first as f32);
            world.barrier()?;
            let start = Instant::now();
            (first..first + batch).try_for_each(|call| self.call(call % roots))?;
            spent += start.elapsed();
        }
        world.shared.driver.take().engine.impose(None);
        let mut seconds = [spent.as_secs_f64() / calls as f64];
        world.all_reduce_in_place(&mut seconds, Max)?;
        Ok(seconds[0])
    }

    fn call(&mut self, root: usize) -> Result<()> {
        let (world, input, output) = (self.world, &self.input[..], &mut self.output[..]);
        match self.call.collective {
            Collective::ALL_REDUCE => world.all_reduce(input, output, Sum),
            Collective::REDUCE => world.reduce(input, output, Sum, root),
            Collective::BROADCAST => world.broadcast_in_place(&mut self.input, root),
            Collective::ALL_GATHER => world.all_gather(input, output),
            Collective::REDUCE_SCATTER => world.reduce_scatter(input, output, Sum),
            Collective::GATHER => world.gather(input, output, root),
            Collective::SCATTER => world.scatter(input, output, root),
            Collective::ALL_TO_ALL => world.all_to_all(input, output),
            _ => world.barrier(),
        }
    }
}
