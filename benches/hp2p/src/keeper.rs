//! Keeps a run's tally, tells the user of it and writes its reports.

use std::{
    fmt::Display,
    io::{self, Write},
    mem,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use oxccl_chart::figure;

use crate::{
    Error, Options,
    formats::Writer,
    options::Settings,
    report::{Ending, Rank, Report, State},
    round::Sample,
    summary::{self, Summary},
    tally::{Exchange, Tally},
};

/// How a run ended, which is the same for all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing was found that the options make a failure.
    Passed,
    /// There are outliers, and the options make that a failure.
    Outliers,
    /// Messages arrived damaged.
    WrongMessages,
    /// This signal ended it.
    Stopped(i32),
}

impl Outcome {
    /// Graver outcomes have greater codes.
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

/// Rank 0, or its deputy, which does nothing but tally unless the run fails.
pub(crate) struct Keeper<'a> {
    is_deputy: bool,
    options: &'a Options,
    tally: Tally,
    writer: Writer,
    progress: ProgressBar,
    last_snapshot: Instant,
    /// How long a snapshot held up the round under way.
    delay: Duration,
}

impl<'a> Keeper<'a> {
    pub(crate) fn new(
        rank: usize,
        options: &'a Options,
        settings: &Settings,
        ranks: Vec<Rank>,
    ) -> Result<Self, Error> {
        let (is_deputy, writer) = (rank != 0, Writer::new(options)?);
        let progress = if is_deputy {
            ProgressBar::hidden()
        } else {
            writer.check()?;
            let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} rounds, {eta} left");
            ProgressBar::new(settings.rounds).with_style(style.expect("the template is valid"))
        };
        let (tally, last_snapshot) = (Tally::new(settings.clone(), ranks), Instant::now());
        Ok(Self {
            is_deputy,
            options,
            tally,
            writer,
            progress,
            last_snapshot,
            delay: Duration::ZERO,
        })
    }

    /// A closed pipe should not cost the measurements.
    fn say(&self, text: impl Display) {
        self.progress.suspend(|| _ = io::stdout().write_all(format!("{text}\n").as_bytes()));
    }

    fn warn(&self, text: impl Display) {
        let line = format!("oxccl: warning: {text}\n");
        self.progress.suspend(|| _ = io::stderr().write_all(line.as_bytes()));
    }

    pub(crate) fn begin(&self) {
        if !self.is_deputy {
            self.say(summary::plan(self.tally.settings(), self.tally.ranks()));
        }
    }

    /// Takes in a round, and writes a report if one is due.
    pub(crate) fn take(&mut self, samples: &[Sample], drawing: Duration, exchanging: Duration) {
        let exchanges = self.tally.add(samples, [drawing, exchanging, mem::take(&mut self.delay)]);
        if self.is_deputy {
            return;
        }
        self.progress.inc(1);
        exchanges.iter().for_each(|exchange| self.warn_if_slow(exchange));
        let Options { snapshot_rounds, snapshot_period, .. } = *self.options;
        let round = self.tally.rounds();
        let is_due = samples.iter().any(|sample| sample.wants_report == 1)
            || snapshot_rounds.is_some_and(|every| round.is_multiple_of(every))
            || snapshot_period.is_some_and(|period| self.last_snapshot.elapsed() >= period);
        if is_due && round < self.tally.settings().rounds {
            let start = Instant::now();
            let report = self.tally.report(Ending { state: State::Running, cause: None });
            match self.writer.write(&report) {
                Ok(files) => self.say(format_args!(
                    "Wrote {files} after round {round}. {}",
                    summary::headline(&report)
                )),
                Err(error) => self.warn(error),
            }
            (self.delay, self.last_snapshot) = (start.elapsed(), Instant::now());
        }
    }

    fn warn_if_slow(&self, &Exchange { ranks, seconds, usual }: &Exchange) {
        let Options { slow_seconds, slow_multiple, .. } = *self.options;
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
        let [first, second] = ranks.map(|rank| &self.tally.ranks()[rank].label);
        let (round, seconds) = (self.tally.rounds(), figure(seconds, 3));
        self.warn(format_args!(
            "in round {round}, {first} and {second} took {seconds} s an exchange, {why}"
        ));
    }

    /// Writes the last report. After a failure the deputy does too, since rank 0 may be gone
    /// whichever rank is `blamed`.
    pub(crate) fn finish(
        mut self,
        ending: &Ending,
        blamed: Option<usize>,
    ) -> Result<Outcome, Error> {
        self.progress.finish_and_clear();
        if self.is_deputy && ending.state != State::Failed {
            return Ok(Outcome::Passed);
        }
        let report = self.tally.report(ending.clone());
        // The file comes first: the output may be a pipe that nobody reads any more.
        let written = self.writer.write(&report);
        if !self.is_deputy || blamed == Some(0) {
            self.say(Summary::of(&report));
        }
        let whose = if self.is_deputy { ", in case rank 0 could not" } else { "" };
        self.say(format_args!("Wrote {}{whose}.", written?));
        Ok(self.outcome(&report))
    }

    fn outcome(&self, Report { verdict, .. }: &Report) -> Outcome {
        if verdict.wrong_messages > 0 {
            Outcome::WrongMessages
        } else if verdict.outlier_count > 0 && self.options.fail_on_outlier {
            Outcome::Outliers
        } else {
            Outcome::Passed
        }
    }
}
