//! Starts a job for each library, and times the jobs in alternating turns.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tempfile::TempDir;

use crate::cell::BenchCase;
use crate::job::LibraryProcess;
use crate::libraries::{JobConfig, JobTransport, Library};
use crate::options::CompareOptions;
use crate::results::{Dropped, LibraryTimes, Results, Role};

/// What all comparisons of a run share.
pub(crate) struct Runner<'a> {
    pub(crate) options: &'a CompareOptions,
    /// The directory of the rank programs. Each comparison creates a subdirectory there.
    pub(crate) scratch: &'a Path,
    /// The rounds of a comparison, and the limit for a turn. A row may change the options' values.
    pub(crate) rounds: u16,
    pub(crate) timeout: Duration,
}

/// The jobs of all libraries in one comparison. They run at the same time, and idle jobs block on a
/// socket.
pub(crate) struct JobSet {
    libraries: Vec<LibraryJob>,
    ranks: usize,
    pub(crate) oversubscribed: bool,
    turn: Duration,
    limit: Duration,
    _sockets: TempDir,
}

/// A library and its job, or the reason why the library was dropped.
struct LibraryJob {
    library: Library,
    job: Result<LibraryProcess, Dropped>,
}

/// A library and the case that it runs. Each workload gets one turn in each round.
#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) library_index: usize,
    pub(crate) cell: BenchCase,
}

impl Runner<'_> {
    /// Starts a job for each library, with buffers large enough for any of `cells`.
    pub(crate) fn start(
        &self,
        libraries: Vec<Library>,
        (ranks, transport): (usize, JobTransport),
        cells: &[BenchCase],
    ) -> Result<JobSet> {
        // Pin the ranks. The kernel would spread oversubscribed ranks unevenly, and differently in
        // each job.
        let highest =
            (1..=ranks).rev().find_map(|cores| oxccl_launch::core_shares(cores).transpose());
        let shares = highest.context("this process may use no processor")??;
        let cpus: Vec<_> = shares.iter().map(|share| share[0]).cycle().take(ranks).collect();
        let oversubscribed = shares.len() < ranks;
        let config = JobConfig {
            ranks,
            transport,
            oversubscribed,
            capacity: cells.iter().map(|cell| cell.length).fold(1, usize::max),
            programs: self.scratch,
        };
        let turn = Duration::from_millis(self.options.turn_ms.into());
        let limit = self.timeout + turn;
        let sockets = tempfile::tempdir_in(self.scratch)?;
        let mut library_jobs = Vec::new();
        for library in libraries {
            let socket = sockets.path().join(library_jobs.len().to_string());
            let cpus = library.is_pinned().then_some(&cpus[..]);
            let job = LibraryProcess::start(&library, &config, &socket, cpus, limit);
            library_jobs.push(LibraryJob {
                job: drop_peer_on_error(&library, job, "at its start")?,
                library,
            });
        }
        Ok(JobSet {
            libraries: library_jobs,
            ranks,
            oversubscribed,
            turn,
            limit,
            _sockets: sockets,
        })
    }

    /// Runs `steps` on a job of `library`, giving them the limit for a turn. Then ends the job, and
    /// returns its output.
    pub(crate) fn run_alone(
        &self,
        library: Library,
        job_shape: (usize, JobTransport),
        cells: &[BenchCase],
        steps: impl FnOnce(&mut LibraryProcess, Duration) -> Result<()>,
    ) -> Result<String> {
        let mut jobs = self.start(vec![library], job_shape, cells)?;
        let mut job = jobs.libraries.remove(0).job.map_err(|dropped| anyhow!(dropped.cause))?;
        steps(&mut job, jobs.limit)?;
        job.finish()
    }

    /// Times every library in every cell.
    pub(crate) fn compare(
        &self,
        libraries: Vec<Library>,
        job_shape: (usize, JobTransport),
        cells: Vec<BenchCase>,
    ) -> Result<Results> {
        let mut columns: Vec<_> = libraries.iter().map(LibraryTimes::of).collect();
        let mut jobs = self.start(libraries, job_shape, &cells)?;
        let rounds = self.rounds.into();
        for &cell in &cells {
            let workloads: Vec<_> =
                (0..columns.len()).map(|library_index| Workload { library_index, cell }).collect();
            let times = jobs.time(&workloads, rounds)?;
            columns.iter_mut().zip(times).for_each(|(column, turns)| column.times.push(turns));
        }
        Ok(Results {
            cells,
            columns,
            rounds,
            oversubscribed: jobs.oversubscribed,
            dropped: jobs.dropped(),
        })
    }
}

impl JobSet {
    /// Verifies each workload's result, and then returns its time per call in microseconds for each
    /// round. A dropped peer has no times.
    pub(crate) fn time(&mut self, workloads: &[Workload], rounds: usize) -> Result<Vec<Vec<f64>>> {
        let turn = self.turn;
        let limit = self.limit;
        // Phase 1: verify the results, and find how many calls fill a turn. The count is a multiple
        // of the number of ranks, so that each rank is the root equally often.
        let step = if workloads[0].cell.has_root { self.ranks } else { 1 };
        let mut calls = Vec::new();
        for &Workload { library_index, cell } in workloads {
            let prepare = |job: &mut LibraryProcess| {
                job.check(cell, limit)?;
                if let Some(calls) = cell.calls_in_turn {
                    return Ok(calls);
                }
                calibrate(step, turn, |calls| {
                    let start = Instant::now();
                    job.time(cell, calls, limit).map(|_| start.elapsed())
                })
            };
            calls.push(self.libraries[library_index].attempt(cell, prepare)?.unwrap_or(0));
        }

        // Phase 2: the timed rounds.
        let is_peer =
            |workload: &Workload| self.libraries[workload.library_index].library.is_peer();
        let peers: Vec<_> = (0..workloads.len()).filter(|&at| is_peer(&workloads[at])).collect();
        let mut times = vec![Vec::new(); workloads.len()];
        for round in 0..rounds {
            for at in order(round, workloads.len()) {
                // A single call may take seconds. Stop timing such a peer once another peer is far
                // faster.
                let may_skip = peers.contains(&at) && calls[at] == step;
                let is_far_behind = |&other: &usize| is_far_slower(&times[at], &times[other]);
                if times[at].len() < round || may_skip && peers.iter().any(is_far_behind) {
                    continue;
                }
                let Workload { library_index, cell } = workloads[at];
                match self.libraries[library_index]
                    .attempt(cell, |job| job.time(cell, calls[at], limit))?
                {
                    Some(time) => times[at].push(time),
                    None => times[at].clear(),
                }
            }
        }
        Ok(times)
    }

    /// Verifies `cell`, and then leaves the jobs idle for `span`. Returns the fraction of a core
    /// that each job's busiest rank used in that time.
    pub(crate) fn idle(&mut self, cell: BenchCase, span: Duration) -> Result<Vec<Option<f64>>> {
        for entry in &mut self.libraries {
            entry.attempt(cell, |job| job.check(cell, self.limit))?;
        }
        let mut read_after = |pause| -> Result<(Vec<_>, Instant)> {
            thread::sleep(pause);
            let read = |entry: &mut LibraryJob| entry.attempt(cell, |job| job.processor_times());
            Ok((self.libraries.iter_mut().map(read).collect::<Result<_>>()?, Instant::now()))
        };
        // Wait one turn first, so that the ranks have finished writing their answers.
        let (before, start) = read_after(self.turn)?;
        let (after, end) = read_after(span)?;
        let share = |(before, after): (Option<Vec<Duration>>, Option<Vec<Duration>>)| {
            let used = after?.into_iter().zip(before?).map(|(after, before)| after - before);
            Some(used.max()?.div_duration_f64(end - start))
        };
        Ok(before.into_iter().zip(after).map(share).collect())
    }

    pub(crate) fn dropped(&self) -> Vec<Dropped> {
        self.libraries
            .iter()
            .filter_map(|library_index| library_index.job.as_ref().err().cloned())
            .collect()
    }
}

impl LibraryTimes {
    pub(crate) fn of(library: &Library) -> Self {
        let role = match library {
            Library::Oxccl(oxccl) if oxccl.is_variant() => Role::Variant,
            Library::Oxccl(_) | Library::Interposed(_) => Role::Own,
            Library::Floor(_) => Role::Floor,
            _ => Role::Peer,
        };
        Self { name: library.name(), role, times: Vec::new() }
    }
}

impl LibraryJob {
    /// Runs `step` on the job, unless the job was dropped. If `step` fails, the job is stopped.
    fn attempt<T>(
        &mut self,
        cell: BenchCase,
        step: impl FnOnce(&mut LibraryProcess) -> Result<T>,
    ) -> Result<Option<T>> {
        let Ok(job) = &mut self.job else { return Ok(None) };
        let outcome = drop_peer_on_error(&self.library, step(job), &format!("from {cell} on"))?;
        Ok(outcome.map_err(|note| self.job = Err(note)).ok())
    }
}

/// Turns a peer's failure into a [`Dropped`] record. A failure of oxccl stays an error.
fn drop_peer_on_error<T>(
    library: &Library,
    outcome: Result<T>,
    place: &str,
) -> Result<Result<T, Dropped>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(error) if library.is_peer() => {
            Ok(Err(Dropped { name: library.name(), cause: format!("{place}: {error:#}") }))
        }
        Err(error) => bail!("{} failed {place}: {error:#}", library.name()),
    }
}

/// Finds how many calls fill a turn, as a multiple of `step`.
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

/// Whether `slow` is so far behind `fast` that more turns would not change the result.
fn is_far_slower(slow: &[f64], fast: &[f64]) -> bool {
    slow.len().min(fast.len()) >= 3 && slow.iter().zip(fast).all(|(slow, fast)| *slow > 3.0 * fast)
}

/// The order of the turns in a round. The first position rotates and the direction alternates, so
/// that no library always runs on the caches that one other library left behind.
fn order(round: usize, count: usize) -> impl Iterator<Item = usize> {
    let step = if round.is_multiple_of(2) { 1 } else { count - 1 };
    (0..count).map(move |place| (round / 2 + place * step) % count)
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
        assert!(is_far_slower(&[4.0, 40.0, 4.0], &[1.0, 10.0, 1.0, 9.0]));
        assert!(!is_far_slower(&[4.0, 4.0], &[1.0, 1.0]));
        assert!(!is_far_slower(&[4.0, 4.0, 4.0], &[1.0, 2.0, 1.0]));
        assert!(!is_far_slower(&[4.0, 4.0, 4.0], &[]));
    }

    #[test]
    fn every_round_gives_everyone_a_turn_in_a_new_order() {
        let rounds: Vec<Vec<_>> = (0..4).map(|round| order(round, 3).collect()).collect();
        assert_eq!(rounds, [[0, 1, 2], [0, 2, 1], [1, 2, 0], [1, 0, 2]]);
    }
}
