//! `oxccl status`.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use oxccl::Config;
use oxccl_context::{JobStatus, RankEntry, RankState};
use oxccl_log::printable;

use crate::{
    print::{cell, json, print, table},
    print_error, prometheus,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A rank's process, or an ancestor such as `oxccl run`. By default, show each of your jobs
    /// that has a rank on this host
    #[arg(value_name = "PID")]
    process: Option<u32>,
    /// Ask the rank that listens at this address, with the key in OXCCL_JOB_KEY. NCCL_DEBUG=INFO
    /// logs each rank's port
    #[arg(long, value_name = "HOST:PORT", value_parser = address, conflicts_with = "process")]
    at: Option<(String, u16)>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Print the ranks' counters in Prometheus's text format. With no job, print no samples
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

fn address(text: &str) -> Result<(String, u16), &'static str> {
    let parts =
        text.rsplit_once(':').and_then(|(host, port)| Some((host.into(), port.parse().ok()?)));
    parts.ok_or("expected a host, a colon and a port")
}

impl Args {
    pub(crate) fn execute(self) -> u8 {
        let jobs = match &self.at {
            Some((host, port)) => JobStatus::at(host, *port, &Config::new().0).map(|job| vec![job]),
            None => JobStatus::of_processes(self.process),
        };
        let Ok(jobs) = jobs.map_err(print_error) else { return 1 };
        // A collector runs this at all times, and a host with no job is nothing wrong.
        if self.prometheus {
            return print(|out| prometheus::write(out, &jobs));
        }
        if jobs.is_empty() {
            let place =
                self.process.map_or("on this host".into(), |id| format!("under process {id}"));
            print_error(format_args!(
                "no job of yours runs {place}. A job appears once two or more ranks have joined \
                 it"
            ));
            return 1;
        }
        print(|out| match self.json {
            true => json(out, &jobs),
            false => jobs.iter().try_for_each(|job| show(out, job)),
        })
    }
}

fn show(out: &mut dyn Write, job: &JobStatus) -> io::Result<()> {
    writeln!(out, "A job of {} ranks", job.ranks.len())?;
    for holdup in &job.holdups {
        let rank = &job.ranks[holdup.rank];
        let waiting = list(&holdup.waiting);
        let host = printable(&rank.host);
        writeln!(
            out,
            "Rank {} on {host} holds up {waiting}: {}",
            rank.rank,
            describe_activity(rank)
        )?;
    }
    for link in &job.stalled_links {
        writeln!(out, "Stalled: {}", printable(link))?;
    }
    if !job.deadlocked.is_empty() {
        writeln!(out, "Deadlock: {} wait for each other in a cycle", list(&job.deadlocked))?;
    }
    let row = |r: &RankEntry| {
        vec![r.rank.to_string(), r.host.clone(), cell(&r.report.process), describe_activity(r)]
    };
    writeln!(out)?;
    table(out, ["Rank", "Host", "PID", "Now"], job.ranks.iter().map(row))?;
    histories(out, job)?;
    writeln!(out)
}

fn describe_activity(rank: &RankEntry) -> String {
    let communicators = &rank.report.communicators;
    let mut activities = Vec::new();
    for communicator_report in communicators {
        let place = match communicators.len() {
            1 => String::new(),
            _ => format!(" of {}", communicator_report.communicator),
        };
        activities.extend(communicator_report.waits.iter().map(|wait| {
            let call = &wait.call;
            let awaited = list(&wait.ranks);
            format!("in {call}{place}, waiting {:.1} s for {awaited}", wait.seconds)
        }));
        let current = communicator_report
            .current
            .iter()
            .filter(|call| communicator_report.waits.iter().all(|w| w.call != **call));
        activities.extend(current.map(|call| format!("in {call}{place}")));
    }
    match rank.state {
        RankState::Running if activities.is_empty() => "in no call".into(),
        RankState::Running => printable(&activities.join("; ")),
        RankState::Silent => "not answering: stopped or cut off".into(),
        _ => "dead, or has left".into(),
    }
}

/// Prints each communicator's last calls, once for each set of ranks with the same history.
fn histories(out: &mut dyn Write, job: &JobStatus) -> io::Result<()> {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for rank in &job.ranks {
        for communicator_report in &rank.report.communicators {
            let key = (
                &communicator_report.communicator,
                communicator_report.size,
                &communicator_report.recent,
                &communicator_report.failure,
            );
            groups.entry(key).or_default().push(rank.rank);
        }
    }
    for ((communicator, size, recent, failure), ranks) in groups {
        let communicator = printable(communicator);
        let ranks = list(&ranks);
        writeln!(out, "\nLast calls of {ranks} in communicator {communicator}, of {size} ranks")?;
        let failure = failure.iter().map(|failure| format!("failed: {failure}"));
        for line in recent.iter().cloned().chain(failure) {
            writeln!(out, "  {}", printable(&line))?;
        }
    }
    for RankEntry { rank, report, .. } in job.ranks.iter().filter(|rank| rank.report.omitted > 0) {
        writeln!(out, "\nRank {rank} has {} more communicators", report.omitted)?;
    }
    Ok(())
}

fn list(ranks: &[usize]) -> String {
    oxccl_log::ranks(ranks.iter().copied())
}
