//! Gives the libraries their turns.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::cell::Cell;
use crate::job::Job;
use crate::libraries::{Library, Setting, Transport};
use crate::options::Options;
use crate::results::{Column, Dropped, Results, Role};

/// What every contest of a run has in common.
pub(crate) struct Arena<'a> {
    pub(crate) options: &'a Options,
    /// The folder of the rank programs, in which each contest makes its own.
    pub(crate) scratch: &'a Path,
}

/// Jobs that are alive at once.
pub(crate) struct Contest {
    teams: Vec<Team>,
    ranks: usize,
    pub(crate) crowded: bool,
    turn: Duration,
    limit: Duration,
    _sockets: TempDir,
}

struct Team {
    library: Library,
    job: Result<Job, Dropped>,
}

/// What takes a turn in each round: a team, and the work that it is asked for.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) team: usize,
    pub(crate) cell: Cell,
}

impl Arena<'_> {
    /// Starts a job for each library, with room for any of `cells`.
    pub(crate) fn start(
        &self,
        libraries: Vec<Library>,
        (ranks, transport): (usize, Transport),
        cells: &[Cell],
    ) -> Result<Contest> {
        // Left to the kernel, crowded ranks stay split unevenly, and in each job differently.
        let most = (1..=ranks).rev().find_map(|cores| oxccl_launch::core_shares(cores).transpose());
        let shares = most.context("this process may use no processor")??;
        let cpus: Vec<_> = shares.iter().map(|share| share[0]).cycle().take(ranks).collect();
        let crowded = shares.len() < ranks;
        let setting = Setting {
            ranks,
            transport,
            crowded,
            capacity: cells.iter().map(|cell| cell.length).fold(1, usize::max),
            programs: self.scratch,
        };
        let turn = Duration::from_millis(self.options.turn_ms.into());
        let limit = Duration::from_secs(self.options.timeout.into()) + turn;
        let sockets = tempfile::tempdir_in(self.scratch)?;
        let mut teams = Vec::new();
        for library in libraries {
            let socket = sockets.path().join(teams.len().to_string());
            let cpus = library.is_pinned().then_some(&cpus[..]);
            let job = Job::start(&library, &setting, &socket, cpus, limit);
            teams.push(Team { job: tolerate(&library, job, "at its start")?, library });
        }
        Ok(Contest { teams, ranks, crowded, turn, limit, _sockets: sockets })
    }

    /// Times every library in every cell.
    pub(crate) fn race(
        &self,
        libraries: Vec<Library>,
        stage: (usize, Transport),
        cells: Vec<Cell>,
    ) -> Result<Results> {
        let mut columns: Vec<_> = libraries.iter().map(Column::of).collect();
        let mut contest = self.start(libraries, stage, &cells)?;
        let rounds = self.options.rounds.into();
        for &cell in &cells {
            let entries: Vec<_> = (0..columns.len()).map(|team| Entry { team, cell }).collect();
            let times = contest.time(&entries, rounds)?;
            columns.iter_mut().zip(times).for_each(|(column, turns)| column.times.push(turns));
        }
        Ok(Results { cells, columns, rounds, crowded: contest.crowded, dropped: contest.dropped() })
    }
}

impl Contest {
    /// Checks each entry's result, and returns its microseconds a call in each round. A peer that
    /// is dropped has none.
    pub(crate) fn time(&mut self, entries: &[Entry], rounds: usize) -> Result<Vec<Vec<f64>>> {
        let (turn, limit) = (self.turn, self.limit);
        // Each rank is the root equally often.
        let step = if entries[0].cell.has_root { self.ranks } else { 1 };
        let mut calls = Vec::new();
        for &Entry { team, cell } in entries {
            let prepare = |job: &mut Job| {
                job.check(cell, limit)?;
                calibrate(step, turn, |calls| {
                    let start = Instant::now();
                    job.time(cell, calls, limit).map(|_| start.elapsed())
                })
            };
            calls.push(self.teams[team].attempt(cell, prepare)?.unwrap_or(0));
        }

        let is_peer = |entry: &Entry| self.teams[entry.team].library.is_peer();
        let peers: Vec<_> = (0..entries.len()).filter(|&at| is_peer(&entries[at])).collect();
        let mut times = vec![Vec::new(); entries.len()];
        for round in 0..rounds {
            for at in order(round, entries.len()) {
                // Turns that cannot be made shorter may take seconds.
                let may_rest = peers.contains(&at) && calls[at] == step;
                let is_beaten = |&other: &usize| is_outclassed(&times[at], &times[other]);
                if times[at].len() < round || may_rest && peers.iter().any(is_beaten) {
                    continue;
                }
                let Entry { team, cell } = entries[at];
                match self.teams[team].attempt(cell, |job| job.time(cell, calls[at], limit))? {
                    Some(time) => times[at].push(time),
                    None => times[at].clear(),
                }
            }
        }
        Ok(times)
    }

    /// Checks `cell`, and leaves the jobs alone for `span`. Returns the share of a core that each
    /// one's busiest rank used meanwhile.
    pub(crate) fn idle(&mut self, cell: Cell, span: Duration) -> Result<Vec<Option<f64>>> {
        for team in &mut self.teams {
            team.attempt(cell, |job| job.check(cell, self.limit))?;
        }
        let mut read_after = |pause| -> Result<(Vec<_>, Instant)> {
            thread::sleep(pause);
            let read = |team: &mut Team| team.attempt(cell, |job| job.processor_times());
            Ok((self.teams.iter_mut().map(read).collect::<Result<_>>()?, Instant::now()))
        };
        // By then the ranks have finished their answers.
        let (before, start) = read_after(self.turn)?;
        let (after, end) = read_after(span)?;
        let share = |(before, after): (Option<Vec<Duration>>, Option<Vec<Duration>>)| {
            let used = after?.into_iter().zip(before?).map(|(after, before)| after - before);
            Some(used.max()?.div_duration_f64(end - start))
        };
        Ok(before.into_iter().zip(after).map(share).collect())
    }

    pub(crate) fn dropped(&self) -> Vec<Dropped> {
        self.teams.iter().filter_map(|team| team.job.as_ref().err().cloned()).collect()
    }
}

impl Column {
    pub(crate) fn of(library: &Library) -> Self {
        let role = match library {
            Library::Oxccl(oxccl) if oxccl.is_variant() => Role::Variant,
            Library::Oxccl(_) => Role::Own,
            _ => Role::Peer,
        };
        Self { name: library.name(), role, times: Vec::new() }
    }
}

impl Team {
    /// Does `step` with the job, if it still runs, and ends the job if that fails.
    fn attempt<T>(
        &mut self,
        cell: Cell,
        step: impl FnOnce(&mut Job) -> Result<T>,
    ) -> Result<Option<T>> {
        let Ok(job) = &mut self.job else { return Ok(None) };
        let outcome = tolerate(&self.library, step(job), &format!("from {cell} on"))?;
        Ok(outcome.map_err(|note| self.job = Err(note)).ok())
    }
}

/// Makes a note of a peer's failure; oxccl's ends the contest.
fn tolerate<T>(library: &Library, outcome: Result<T>, place: &str) -> Result<Result<T, Dropped>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(error) if library.is_peer() => {
            Ok(Err(Dropped { name: library.name(), cause: format!("{place}: {error:#}") }))
        }
        Err(error) => bail!("{} failed {place}: {error:#}", library.name()),
    }
}

/// Finds how many calls fill a turn: a multiple of `step`.
fn calibrate(
    step: usize,
    turn: Duration,
    mut length_of: impl FnMut(usize) -> Result<Duration>,
) -> Result<usize> {
    let mut calls = step;
    loop {
        // One slow trial must not leave a library with turns too short to time.
        let mut length = length_of(calls)?;
        if length * 4 >= turn {
            length = length.min(length_of(calls)?);
        }
        if length * 4 >= turn {
            let fitting = calls as f64 * turn.div_duration_f64(length);
            return Ok((fitting as usize).max(1).next_multiple_of(step));
        }
        calls *= 4;
    }
}

/// Whether `slow` has lost by so much to `fast` that more turns would only make the run long.
fn is_outclassed(slow: &[f64], fast: &[f64]) -> bool {
    slow.len().min(fast.len()) >= 3 && slow.iter().zip(fast).all(|(slow, fast)| *slow > 3.0 * fast)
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
    fn a_peer_is_outclassed_only_by_losing_threefold_in_every_one_of_three_rounds() {
        assert!(is_outclassed(&[4.0, 40.0, 4.0], &[1.0, 10.0, 1.0, 9.0]));
        assert!(!is_outclassed(&[4.0, 4.0], &[1.0, 1.0]));
        assert!(!is_outclassed(&[4.0, 4.0, 4.0], &[1.0, 2.0, 1.0]));
        assert!(!is_outclassed(&[4.0, 4.0, 4.0], &[]));
    }

    #[test]
    fn every_round_gives_everyone_a_turn_in_a_new_order() {
        let rounds: Vec<Vec<_>> = (0..4).map(|round| order(round, 3).collect()).collect();
        assert_eq!(rounds, [[0, 1, 2], [0, 2, 1], [1, 2, 0], [1, 0, 2]]);
    }
}
