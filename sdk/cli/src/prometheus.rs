//! The status of jobs in Prometheus's text format.

use std::io::{self, Write};

use oxccl_context::{JobStatus, RankEntry, RankState};

/// One value of a metric: any label beyond those of its rank, and the number.
type Sample = (Option<(&'static str, String)>, f64);

struct Metric {
    name: &'static str,
    kind: &'static str,
    help: &'static str,
    samples: fn(&RankEntry) -> Vec<Sample>,
}

macro_rules! for_each {
    ($list:ident by $label:ident, $field:ident) => {
        |rank| {
            let counters = rank.report.counters.$list.iter();
            let sample = |label: String, value| (Some((stringify!($label), label)), value);
            counters.map(|it| sample(it.$label.to_string(), it.$field as f64)).collect()
        }
    };
}

const METRICS: [Metric; 9] = [
    Metric {
        name: "oxccl_up",
        kind: "gauge",
        help: "Whether the rank answered.",
        samples: |rank| vec![(None, u8::from(rank.state == RankState::Running).into())],
    },
    Metric {
        name: "oxccl_calls_total",
        kind: "counter",
        help: "Calls that the rank has begun.",
        samples: for_each!(calls by call, count),
    },
    Metric {
        name: "oxccl_call_bytes_total",
        kind: "counter",
        help: "The sum of the sizes of those calls.",
        samples: for_each!(calls by call, bytes),
    },
    Metric {
        name: "oxccl_wait_seconds_total",
        kind: "counter",
        help: "How long calls have waited for the peer.",
        samples: for_each!(peers by peer, waited_seconds),
    },
    Metric {
        name: "oxccl_link_resumptions_total",
        kind: "counter",
        help: "Times that a link to the peer failed and resumed on the same paths.",
        samples: for_each!(peers by peer, resumptions),
    },
    Metric {
        name: "oxccl_link_failovers_total",
        kind: "counter",
        help: "Times that a link to the peer gave up a path.",
        samples: for_each!(peers by peer, failovers),
    },
    Metric {
        name: "oxccl_link_returns_total",
        kind: "counter",
        help: "Times that a link to the peer took a path back.",
        samples: for_each!(peers by peer, returns),
    },
    Metric {
        name: "oxccl_stall_seconds",
        kind: "gauge",
        help: "How long the rank's longest stalled call has made no progress.",
        samples: |rank| {
            let waits = rank.report.communicators.iter().flat_map(|activity| &activity.waits);
            vec![(None, waits.map(|wait| wait.seconds).fold(0.0, f64::max))]
        },
    },
    Metric {
        name: "oxccl_failed_communicators",
        kind: "gauge",
        help: "How many of the rank's communicators have failed.",
        samples: |rank| {
            let failures = rank.report.communicators.iter().filter(|it| it.failure.is_some());
            vec![(None, failures.count() as f64)]
        },
    },
];

/// A label's value, with the three characters escaped that the format requires.
fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

pub(crate) fn write(out: &mut dyn Write, jobs: &[JobStatus]) -> io::Result<()> {
    for Metric { name, kind, help, samples } in METRICS {
        writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        for (job, rank) in jobs.iter().flat_map(|job| job.ranks.iter().map(move |it| (job, it))) {
            // Only `oxccl_up` is known of a rank that did not answer.
            if rank.state != RankState::Running && name != "oxccl_up" {
                continue;
            }
            let host = escaped(&rank.host);
            let labels = format!(r#"job_id="{}",rank="{}",host="{host}""#, job.id, rank.rank);
            for (label, value) in samples(rank) {
                let extra = label.map(|(name, text)| format!(r#",{name}="{}""#, escaped(&text)));
                writeln!(out, "{name}{{{labels}{}}} {value}", extra.unwrap_or_default())?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_name_cannot_end_its_label() {
        assert_eq!(escaped("a\"} 1\nb\\"), r#"a\"} 1\nb\\"#);
    }
}
