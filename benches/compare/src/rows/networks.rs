//! The row that times two hosts on links like those of clouds, and the cost of encryption.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use oxccl_perf::median;

use crate::{
    libraries::built,
    report::{Section, TargetResult, table},
    runner::Runner,
};

const LARGE: usize = 64 << 20;
const SMALL: usize = 8;

/// Bytes a microsecond on a link of 1 Gbit/s.
const GIGABIT: f64 = 125.0;

/// The contenders of the rank program, and their columns' headings.
const DEFAULT: &str = "default";
const CLEAR: &str = "ENCRYPT=0";
const ONE_FLOW: &str = "NSOCKS_PERTHREAD=1";
const TCP: &str = "tcp";
const COLUMNS: [(&str, &str); 4] = [
    (DEFAULT, "oxccl"),
    (CLEAR, "Not encrypted"),
    (ONE_FLOW, "One connection"),
    (TCP, "Plain TCP"),
];

/// What oxccl's default is measured against.
enum Baseline {
    /// The link's nominal rate.
    Gigabit,
    Contender(&'static str),
}

struct Case {
    name: &'static str,
    /// The rate for `hosts.sh`, the cap on each flow, and the round trip in milliseconds.
    rate: &'static str,
    flow_rate: Option<&'static str>,
    round_trip: Option<u32>,
    bytes: usize,
    contenders: &'static [&'static str],
    baseline: Baseline,
    /// The least share of the baseline's speed.
    target: Option<f64>,
}

const UNLIMITED: Case = Case {
    name: "Unlimited link",
    rate: "unlimited",
    flow_rate: None,
    round_trip: None,
    bytes: LARGE,
    contenders: &[DEFAULT, CLEAR, ONE_FLOW, TCP],
    baseline: Baseline::Contender(CLEAR),
    target: None,
};
const LONG: Case = Case { baseline: Baseline::Contender(TCP), target: Some(0.85), ..UNLIMITED };
const CASES: [Case; 7] = [
    Case {
        name: "1 Gbit/s",
        rate: "1gbit",
        contenders: &[DEFAULT, CLEAR, TCP],
        baseline: Baseline::Gigabit,
        target: Some(0.9),
        ..UNLIMITED
    },
    // A call that is 5% slower has this share of the speed.
    Case {
        name: "1 Gbit/s, 8 B",
        rate: "1gbit",
        bytes: SMALL,
        contenders: &[DEFAULT, CLEAR],
        target: Some(1.0 / 1.05),
        ..UNLIMITED
    },
    Case { name: "Unlimited link, 8 B", bytes: SMALL, contenders: &[DEFAULT, CLEAR], ..UNLIMITED },
    UNLIMITED,
    Case {
        name: "1 Gbit/s, flows capped at 250 Mbit/s",
        rate: "1gbit",
        flow_rate: Some("250mbit"),
        contenders: &[DEFAULT, ONE_FLOW],
        baseline: Baseline::Gigabit,
        target: Some(0.85),
        ..UNLIMITED
    },
    Case { name: "Round trip of 10 ms", round_trip: Some(10), ..LONG },
    Case { name: "Round trip of 50 ms", round_trip: Some(50), ..LONG },
];

impl Case {
    /// Runs the two ranks. Returns, for each round, each contender's microseconds a call.
    fn run(&self, runner: &Runner) -> Result<Vec<Vec<f64>>> {
        let rounds = usize::from(runner.rounds);
        // A large call takes up to seconds. Small calls differ little, and need many rounds.
        let (calls, rounds) =
            if self.bytes == SMALL { (1000, 4 * rounds) } else { (1, rounds.div_ceil(3)) };
        let mut command = Command::new(runner.scratch.join("hosts.sh"));
        command.args(["2", "1", self.rate]).arg(built("oxccl-compare-network")?);
        command.args([self.bytes, calls, rounds].map(|it| it.to_string())).args(self.contenders);
        command.env("OXCCL_CONF_FILE", "none").envs(self.flow_rate.map(|it| ("FLOW_RATE", it)));
        if let Some(milliseconds) = self.round_trip {
            command.env("DELAY_LINE", built("oxccl-compare-delay-line")?);
            command.env("ROUND_TRIP_MS", milliseconds.to_string());
        }
        let output = command.stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{}: the ranks failed ({})", self.name, output.status);
        let parse = |line: &str| line.split(' ').map(str::parse).collect();
        let times: Vec<_> =
            str::from_utf8(&output.stdout)?.lines().map(parse).collect::<Result<_, _>>()?;
        ensure!(times.len() == rounds, "{}: the ranks reported {} rounds", self.name, times.len());
        Ok(times)
    }

    fn position(&self, contender: &str) -> Option<usize> {
        self.contenders.iter().position(|&it| it == contender)
    }

    /// The default's speed as a share of the baseline's: the median over the rounds.
    fn share(&self, times: &[Vec<f64>]) -> Option<f64> {
        let share = |round: &Vec<f64>| match self.baseline {
            Baseline::Gigabit => Some(self.bytes as f64 / GIGABIT / round[0]),
            Baseline::Contender(name) => Some(round[self.position(name)?] / round[0]),
        };
        median(&times.iter().map(share).collect::<Option<Vec<_>>>()?)
    }

    fn cell(&self, times: &[Vec<f64>], contender: &str) -> Option<String> {
        let position = self.position(contender)?;
        let time = median(&Vec::from_iter(times.iter().map(|round| round[position])))?;
        Some(match self.bytes {
            SMALL => format!("{time:.2} µs"),
            bytes => format!("{:.1} MB/s", bytes as f64 / time),
        })
    }
}

pub(super) fn measure(runner: &Runner) -> Result<Section> {
    let headings = COLUMNS.map(|column| column.1.to_owned());
    let mut lines = vec![Vec::from_iter(["Link".to_owned()].into_iter().chain(headings))];
    let mut target_results = Vec::new();
    for case in &CASES {
        // A small call's time varies by a few percent with where a process's memory lies.
        let launches = if case.bytes == SMALL { 5 } else { 1 };
        let times = (0..launches).map(|_| case.run(runner)).collect::<Result<Vec<_>>>()?.concat();
        let cells = COLUMNS.map(|column| case.cell(&times, column.0).unwrap_or("-".into()));
        lines.push([case.name.to_owned()].into_iter().chain(cells).collect());
        let share = case.share(&times).context("a case lacks its baseline")?;
        let baseline = match case.baseline {
            Baseline::Gigabit => {
                ensure!(share <= 1.0, "{}: the data did not cross the link", case.name);
                "the link's rate"
            }
            Baseline::Contender(TCP) => "plain TCP's speed",
            Baseline::Contender(_) => "the speed without encryption",
        };
        target_results.push(TargetResult {
            subject: case.name.into(),
            figure: format!("{:.1}% of {baseline}", 100.0 * share),
            target: case.target.map_or("-".into(), |least| format!("{:.1}%", 100.0 * least)),
            met: case.target.map(|least| share >= least),
        });
    }
    let text = format!(
        "An all-reduce of 64 MiB, or of 8 B, between two hosts; medians.\n\n{}",
        table(&lines, 1)
    );
    Ok(Section { text, target_results, ..Section::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_of_the_link_or_of_the_same_round_of_another_contender() {
        let at_line_rate = LARGE as f64 / GIGABIT;
        assert_eq!(CASES[0].share(&[vec![2.0 * at_line_rate, 1.0, 1.0]]), Some(0.5));
        let rounds = [vec![10.0, 5.0], vec![4.0, 3.0], vec![1.0, 1.0]];
        assert_eq!(CASES[1].share(&rounds), Some(0.75));
    }
}
