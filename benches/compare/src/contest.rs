//! Gives the libraries their turns.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use crate::job::Job;
use crate::libraries::{Library, Setting};
use crate::options::{Cell, Options, Peer, Transport};

pub(crate) struct Results {
    pub(crate) cells: Vec<Cell>,
    pub(crate) columns: Vec<Column>,
    pub(crate) pinned: bool,
    pub(crate) not_installed: Vec<&'static str>,
    /// For each peer that was dropped, where and why.
    pub(crate) dropped: Vec<String>,
}

/// One library's times.
pub(crate) struct Column {
    pub(crate) name: &'static str,
    pub(crate) is_peer: bool,
    /// Microseconds a call, by cell and round. Cells from the one where it was dropped are absent.
    pub(crate) times: Vec<Vec<f64>>,
}

struct Contestant {
    library: Library,
    /// `None` once it is dropped.
    job: Option<Job>,
    /// The calls in a turn and the times so far, in the current cell.
    calls: usize,
    turns: Vec<f64>,
    times: Vec<Vec<f64>>,
}

pub(crate) fn run(options: &Options, cells: &[Cell], scratch: &Path) -> Result<Results> {
    let (libraries, not_installed) = entrants(options)?;
    let shares = oxccl_launch::core_shares(options.ranks())?;
    let cpus = shares.map(|shares| shares.iter().map(|share| share[0]).collect::<Vec<_>>());
    let setting = Setting {
        ranks: options.ranks(),
        transport: options.transport,
        oversubscribed: cpus.is_none(),
        capacity: cells.iter().map(|cell| cell.length).fold(1, usize::max),
        scratch,
    };

    let mut dropped = Vec::new();
    let mut contestants = Vec::new();
    for library in libraries {
        let started = Job::start(&library, &setting, cpus.as_deref());
        let job = tolerate(&library, started, "at its start", &mut dropped)?;
        contestants.push(Contestant { library, job, calls: 0, turns: vec![], times: vec![] });
    }
    for &cell in cells {
        eprintln!("compare: {cell}");
        contest(options, cell, &mut contestants, &mut dropped)?;
    }

    let column = |Contestant { library, times, .. }| Column {
        name: library.name(),
        is_peer: library.is_peer(),
        times,
    };
    let columns = contestants.into_iter().map(column).collect();
    Ok(Results { cells: cells.to_vec(), columns, pinned: cpus.is_some(), not_installed, dropped })
}

/// The libraries that take part, and the names of the peers that cannot.
fn entrants(options: &Options) -> Result<(Vec<Library>, Vec<&'static str>)> {
    const HINT: &str = "run `cargo xtask setup`";
    let (mut libraries, mut not_installed) = (Vec::new(), Vec::new());
    let is_chosen = |peer: &&Peer| options.peers.is_empty() || options.peers.contains(peer);
    for peer in Peer::value_variants().iter().filter(is_chosen) {
        match peer.find(&options.peers_dir) {
            Some(library) => libraries.push(library),
            None if options.peers.is_empty() => not_installed.push(peer.name()),
            None => bail!("{} is not installed; {HINT}", peer.name()),
        }
    }
    ensure!(!libraries.is_empty(), "no MPI library is installed; {HINT}");
    libraries.push(Library::Oxccl { shared_buffers: false });
    if options.transport == Transport::Shm {
        libraries.push(Library::Oxccl { shared_buffers: true });
    }
    Ok((libraries, not_installed))
}

fn contest(
    options: &Options,
    cell: Cell,
    contestants: &mut [Contestant],
    dropped: &mut Vec<String>,
) -> Result<()> {
    let turn = Duration::from_millis(options.turn_ms.into());
    let limit = Duration::from_secs(options.timeout.into()) + turn;
    let place = format!("from {cell} on");
    for contestant in contestants.iter_mut() {
        let prepare = |job: &mut Job| {
            job.check(cell, limit)?;
            calibrate(options.ranks(), turn, |calls| {
                let start = Instant::now();
                job.time(cell, calls, limit).map(|_| start.elapsed())
            })
        };
        contestant.calls = contestant.attempt(prepare, &place, dropped)?.unwrap_or(0);
    }
    for round in 0..usize::from(options.rounds) {
        for index in order(round, contestants.len()) {
            let contestant = &mut contestants[index];
            let calls = contestant.calls;
            let time = contestant.attempt(|job| job.time(cell, calls, limit), &place, dropped)?;
            contestant.turns.extend(time);
        }
    }
    for contestant in contestants.iter_mut().filter(|contestant| contestant.job.is_some()) {
        contestant.times.push(std::mem::take(&mut contestant.turns));
    }
    Ok(())
}

impl Contestant {
    /// Does `step` with the job, if it still runs, and ends the job if that fails.
    fn attempt<T>(
        &mut self,
        step: impl FnOnce(&mut Job) -> Result<T>,
        place: &str,
        dropped: &mut Vec<String>,
    ) -> Result<Option<T>> {
        let Some(job) = &mut self.job else { return Ok(None) };
        let outcome = tolerate(&self.library, step(job), place, dropped)?;
        self.job.take_if(|_| outcome.is_none());
        Ok(outcome)
    }
}

/// Notes a peer's failure and goes on; oxccl's ends the comparison.
fn tolerate<T>(
    library: &Library,
    outcome: Result<T>,
    place: &str,
    dropped: &mut Vec<String>,
) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if library.is_peer() => {
            dropped.push(format!("{} was dropped {place}: {error:#}", library.name()));
            Ok(None)
        }
        Err(error) => bail!("{} failed {place}: {error:#}", library.name()),
    }
}

/// Finds how many calls fill a turn: a multiple of `ranks`, so that each is the root equally often.
fn calibrate(
    ranks: usize,
    turn: Duration,
    mut length_of: impl FnMut(usize) -> Result<Duration>,
) -> Result<usize> {
    let mut calls = ranks;
    loop {
        // One slow trial must not leave a library with turns too short to time.
        let mut length = length_of(calls)?;
        if length * 4 >= turn {
            length = length.min(length_of(calls)?);
        }
        if length * 4 >= turn {
            let fitting = calls as f64 * turn.div_duration_f64(length);
            return Ok((fitting as usize).max(1).next_multiple_of(ranks));
        }
        calls *= 4;
    }
}

/// Who goes when: the first place rotates and the direction alternates, so that no library always
/// inherits the same one's caches.
fn order(round: usize, contestants: usize) -> impl Iterator<Item = usize> {
    let step = if round.is_multiple_of(2) { 1 } else { contestants - 1 };
    (0..contestants).map(move |place| (round / 2 + place * step) % contestants)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calibration_fills_a_turn_with_whole_rotations_despite_a_stall() {
        let turn = Duration::from_millis(20);
        let mut stall = Duration::from_secs(1);
        let length_of =
            |calls| Ok(Duration::from_micros(calls as u64) + std::mem::take(&mut stall));
        assert_eq!(calibrate(3, turn, length_of).unwrap(), 20_001);
        assert_eq!(calibrate(3, turn, |_| Ok(Duration::from_secs(1))).unwrap(), 3);
    }

    #[test]
    fn every_round_gives_everyone_a_turn_in_a_new_order() {
        let rounds: Vec<Vec<_>> = (0..4).map(|round| order(round, 3).collect()).collect();
        assert_eq!(rounds, [[0, 1, 2], [0, 2, 1], [1, 2, 0], [1, 0, 2]]);
    }
}
