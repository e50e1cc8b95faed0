//! Collects a run's measurements, prints its progress and writes its reports.

use std::{
    fmt::Display,
    io::{self, Write},
    mem,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use oxccl_chart::figure;

use crate::{
    Error, Hp2pOptions,
    accumulator::{Accumulator, PairExchange},
    formats::ReportWriter,
    options::RunSettings,
    report::{Ending, Hp2pReport, RankLabel, RunState},
    round::Sample,
    summary::{self, Summary},
};

/// How a run ended, which is the same for all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunOutcome {
    /// The run found nothing that counts as a failure.
    Passed,
    /// There are outliers, and `--fail-on-outlier` was given.
    Outliers,
    /// Messages arrived damaged.
    WrongMessages,
    /// This signal stopped the run.
    Stopped(i32),
}

impl RunOutcome {
    /// A more serious outcome has a higher code.
    pub(crate) fn code(self) -> i32 {
        match self {
            Self::Passed => 0,
            Self::Outliers => 1,
            Self::WrongMessages => 2,
            Self::Stopped(signal) => 2 + signal,
        }
    }

    pub(crate) fn from_code(code: i32) -> Self {
        let plain = [Self::Passed, Self::Outliers, Self::WrongMessages];
        plain.into_iter().find(|plain| plain.code() == code).unwrap_or(Self::Stopped(code - 2))
    }
}

/// Runs on rank 0 and on one backup rank. The backup only accumulates the measurements, unless the
/// run fails.
pub(crate) struct Collector<'a> {
    is_backup: bool,
    options: &'a Hp2pOptions,
    accumulator: Accumulator,
    writer: ReportWriter,
    progress: ProgressBar,
    last_snapshot: Instant,
    /// How long a snapshot delayed the current round.
    delay: Duration,
}

impl<'a> Collector<'a> {
    pub(crate) fn new(
        rank: usize,
        options: &'a Hp2pOptions,
        settings: &RunSettings,
        ranks: Vec<RankLabel>,
    ) -> Result<Self, Error> {
        let is_backup = rank != 0;
        let writer = ReportWriter::new(options)?;
        let progress = if is_backup {
            ProgressBar::hidden()
        } else {
            writer.check()?;
            let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} rounds, {eta} left");
            ProgressBar::new(settings.rounds).with_style(style.expect("the template is valid"))
        };
        let accumulator = Accumulator::new(settings.clone(), ranks);
        let last_snapshot = Instant::now();
        Ok(Self {
            is_backup,
            options,
            accumulator,
            writer,
            progress,
            last_snapshot,
            delay: Duration::ZERO,
        })
    }

    /// Prints a line. Write errors are ignored, so that a closed pipe does not lose the
    /// measurements.
    fn say(&self, text: impl Display) {
        self.progress.suspend(|| _ = io::stdout().write_all(format!("{text}\n").as_bytes()));
    }

    fn warn(&self, text: impl Display) {
        let line = format!("oxccl: warning: {text}\n");
        self.progress.suspend(|| _ = io::stderr().write_all(line.as_bytes()));
    }

    pub(crate) fn begin(&self) {
        if !self.is_backup {
            self.say(summary::plan(self.accumulator.settings(), self.accumulator.ranks()));
        }
    }

    /// Records a round, and writes a snapshot if one is due.
    pub(crate) fn take(
        &mut self,
        samples: &[Sample],
        pairing_time: Duration,
        exchange_time: Duration,
    ) {
        let exchanges = self
            .accumulator
            .add(samples, [pairing_time, exchange_time, mem::take(&mut self.delay)]);
        if self.is_backup {
            return;
        }
        self.progress.inc(1);
        exchanges.iter().for_each(|exchange| self.warn_if_slow(exchange));
        let Hp2pOptions { snapshot_rounds, snapshot_period, .. } = *self.options;
        let round = self.accumulator.rounds();
        let is_due = samples.iter().any(|sample| sample.wants_report == 1)
            || snapshot_rounds.is_some_and(|every| round.is_multiple_of(every))
            || snapshot_period.is_some_and(|period| self.last_snapshot.elapsed() >= period);
        if is_due && round < self.accumulator.settings().rounds {
            let start = Instant::now();
            let report = self.accumulator.report(Ending { state: RunState::Running, cause: None });
            match self.writer.write(&report) {
                Ok(files) => self.say(format_args!(
                    "Wrote {files} after round {round}. {}",
                    summary::headline(&report)
                )),
                Err(error) => self.warn(error),
            }
            self.delay = start.elapsed();
            self.last_snapshot = Instant::now();
        }
    }

    fn warn_if_slow(&self, &PairExchange { ranks, seconds, usual }: &PairExchange) {
        let Hp2pOptions { slow_seconds, slow_multiple, .. } = *self.options;
        let times = usual.map(|usual| seconds / usual);
        let why = if let Some(limit) = slow_seconds.filter(|&limit| seconds > limit) {
            format!("more than {limit} s")
        } else if let Some((times, _)) =
            times.zip(slow_multiple).filter(|(times, most)| times > most)
        {
            format!("{} times the mean so far", figure(times, 3))
        } else {
            return;
        };
        let [first, second] = ranks.map(|rank| &self.accumulator.ranks()[rank].label);
        let round = self.accumulator.rounds();
        let seconds = figure(seconds, 3);
        self.warn(format_args!(
            "in round {round}, {first} and {second} took {seconds} s an exchange, {why}"
        ));
    }

    /// Writes the final report. After a failure the backup rank writes it too, because rank 0 may
    /// be gone even if `failed_rank` is another rank.
    pub(crate) fn finish(
        mut self,
        ending: &Ending,
        failed_rank: Option<usize>,
    ) -> Result<RunOutcome, Error> {
        self.progress.finish_and_clear();
        if self.is_backup && ending.state != RunState::Failed {
            return Ok(RunOutcome::Passed);
        }
        let report = self.accumulator.report(ending.clone());
        // The file comes first: the output may be a pipe that nobody reads any more.
        let written = self.writer.write(&report);
        if !self.is_backup || failed_rank == Some(0) {
            self.say(Summary::of(&report));
        }
        let whose = if self.is_backup { ", in case rank 0 could not" } else { "" };
        self.say(format_args!("Wrote {}{whose}.", written?));
        Ok(self.outcome(&report))
    }

    fn outcome(&self, Hp2pReport { verdict, .. }: &Hp2pReport) -> RunOutcome {
        if verdict.wrong_messages > 0 {
            RunOutcome::WrongMessages
        } else if verdict.outlier_count > 0 && self.options.fail_on_outlier {
            RunOutcome::Outliers
        } else {
            RunOutcome::Passed
        }
    }
}
