//! Finds the fastest algorithm, protocol and chunk size for one call.
//!
//! The candidates take short turns, because a machine's speed drifts. All ranks see the same times,
//! so they all drop the same candidates. There are three stages:
//!
//! 1. Screening drops the clearly slow candidates.
//! 2. Ranking orders the best few.
//! 3. Confirmation times the best candidate against the automatic choice once more, because the
//!    best of many noisy times is partly luck.

use oxccl::{Communicator, Error, ErrorKind, Result};
use oxccl_abi::{BUFFERED_BYTES, Call, Collective, DataType, Protocol};
use oxccl_inspect::simulate;
use oxccl_perf::median;
use oxccl_select::{Choice, PlanError, Planner, TuningTable};

use super::{
    Timing, TuningResult,
    timer::{CallTimer, REWRITE_FROM},
};

/// The number of rounds in each stage, and the number of candidates that are ranked besides the
/// automatic choice.
const SCREENING_ROUNDS: usize = 3;
const RANKING_ROUNDS: usize = 7;
const CONFIRMATION_ROUNDS: usize = 11;
const SHORTLIST: usize = 4;
/// Seconds to aim for in a turn.
const TURN_SECONDS: f64 = 4e-3;
/// A candidate is skipped if its predicted time is this many times the best prediction. It is
/// dropped from screening once its best turn is this many times the best turn overall.
const MAX_PREDICTED_RATIO: f64 = 12.0;
const MAX_MEASURED_RATIO: f64 = 2.5;
/// The most ranks whose plans are simulated.
const SIMULATED_RANKS: usize = 256;

#[derive(Clone)]
struct TimedChoice {
    choice: Choice,
    /// Seconds per call in each turn of the latest stage that the candidate ran in.
    times: Vec<f64>,
}

impl TimedChoice {
    fn best(&self) -> f64 {
        self.times.iter().copied().fold(f64::INFINITY, f64::min)
    }

    /// The median of `other`'s time divided by this candidate's time, over the rounds of one stage.
    fn speedup_over(&self, other: &Self) -> f64 {
        let ratios = other.times.iter().zip(&self.times).map(|(other, own)| other / own);
        median(&Vec::from_iter(ratios)).expect("both have run")
    }
}

fn calls_in_a_turn(seconds: f64) -> usize {
    (TURN_SECONDS / seconds).clamp(2.0, 5000.0) as usize
}

/// Lists the automatic choice, followed by every other choice that could behave differently.
fn choices(planner: &Planner, call: &Call<'_>) -> std::result::Result<Vec<Choice>, PlanError> {
    let (chooser, target) = (&planner.chooser, &planner.target());
    let mut choices = vec![planner.choose(call)?];
    let bytes = call.bytes(target.facts.size());
    let mut all = chooser.candidates(call, target)?;
    // A tuned choice is trusted like a user's choice, so exclude algorithms that failed their
    // check.
    all.retain(|choice| chooser.may_run(choice, call, target));
    let best_prediction = all.iter().map(|choice| choice.seconds).fold(f64::INFINITY, f64::min);
    let protocols_differ = (BUFFERED_BYTES + 1..REWRITE_FROM).contains(&bytes);
    for choice in
        all.into_iter().filter(|choice| choice.seconds <= best_prediction * MAX_PREDICTED_RATIO)
    {
        let framed =
            protocols_differ.then(|| Choice { protocol: Protocol::LL128, ..choice.clone() });
        for variant in framed.into_iter().chain([choice]) {
            // If an algorithm predicts the same time for two chunk sizes, the chunk size does not
            // affect it.
            let is_listed = choices.iter().any(|listed| {
                (listed.algorithm, listed.seconds) == (variant.algorithm, variant.seconds)
                    && (listed.protocol == variant.protocol || !protocols_differ)
            });
            if !is_listed {
                choices.push(variant);
            }
        }
    }
    Ok(choices)
}

fn screen(timer: &mut CallTimer<'_>, choices: Vec<Choice>) -> Result<Vec<TimedChoice>> {
    let mut candidates = Vec::new();
    for choice in choices {
        // The first turn connects the links, and tells how many calls fill a turn.
        let calls = calls_in_a_turn(timer.turn(&choice, 1)?);
        candidates.push(TimedChoice { times: vec![timer.turn(&choice, calls)?], choice });
    }
    for _ in 1..SCREENING_ROUNDS {
        let best = candidates.iter().map(TimedChoice::best).fold(f64::INFINITY, f64::min);
        for candidate in
            candidates.iter_mut().filter(|candidate| candidate.best() <= best * MAX_MEASURED_RATIO)
        {
            candidate.times.push(timer.turn(&candidate.choice, calls_in_a_turn(candidate.best()))?);
        }
    }
    Ok(candidates)
}

/// Times the `candidates` again, with the same number of calls and in a rotating order.
fn time_in_rounds(
    timer: &mut CallTimer<'_>,
    candidates: &mut [TimedChoice],
    rounds: usize,
) -> Result<()> {
    let calls = calls_in_a_turn(candidates[0].best()).next_multiple_of(timer.roots());
    candidates.iter_mut().for_each(|candidate| candidate.times.clear());
    for round in 0..rounds {
        for turn in 0..candidates.len() {
            let candidate = &mut candidates[(round + turn) % candidates.len()];
            candidate.times.push(timer.turn(&candidate.choice, calls)?);
        }
    }
    Ok(())
}

pub(crate) fn tune_call(
    world: &Communicator,
    collective: Collective,
    bytes: usize,
    links: &TuningTable,
) -> Result<TuningResult> {
    let mut call = Call::new(collective, DataType::F32, 1);
    call.count = bytes.div_ceil(call.bytes(world.size()));
    let planner = world.planner();
    let chooser = &planner.chooser;
    let target = planner.target();
    let choices = choices(&planner, &call).map_err(|why| Error::new(ErrorKind::Plugin, why))?;

    // Run the three stages. The automatic choice stays at index 0 until the last stage is over.
    let mut timer = CallTimer::new(world, call)?;
    let mut ranked = screen(&mut timer, choices)?;
    ranked[1..].sort_by(|a, b| a.best().total_cmp(&b.best()));
    let shortlisted = ranked.len().min(1 + SHORTLIST);
    let finalists = ranked.len().min(2);
    time_in_rounds(&mut timer, &mut ranked[..shortlisted], RANKING_ROUNDS)?;
    let baseline = ranked[0].clone();
    ranked[1..shortlisted]
        .sort_by(|a, b| b.speedup_over(&baseline).total_cmp(&a.speedup_over(&baseline)));
    time_in_rounds(&mut timer, &mut ranked[..finalists], CONFIRMATION_ROUNDS)?;
    let automatic = ranked[0].clone();
    if ranked[finalists - 1].speedup_over(&automatic) > 1.0 {
        ranked.swap(0, 1);
    }

    let timing = |TimedChoice { choice, times }: &TimedChoice| Timing {
        algorithm: chooser.name(choice).into(),
        protocol: choice.protocol.name(),
        chunk_bytes: choice.chunk_bytes,
        seconds: median(times).expect("every candidate has run"),
    };

    // Simulate the automatic choice on the measured links, for comparison with its measured time.
    let mut measured = target.facts;
    measured.near = links.memory.or(links.loopback).unwrap_or(measured.near);
    measured.far = links.network.unwrap_or(measured.far);
    let plan_of =
        |rank| chooser.plan(&automatic.choice, &call, &target, rank).map_err(|why| why.to_string());
    let simulation = (world.size() <= SIMULATED_RANKS)
        .then(|| simulate(&call, &measured, None, &[], plan_of).ok());
    Ok(TuningResult {
        collective: collective.name(),
        bytes: call.bytes(world.size()),
        automatic: timing(&automatic),
        simulated: simulation.flatten().map(|simulation| simulation.seconds),
        ratio: ranked[0].speedup_over(&automatic),
        tried: ranked.iter().map(timing).collect(),
    })
}
