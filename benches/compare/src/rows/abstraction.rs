//! The row that holds each way of summing one integer against the raw call.

use anyhow::Result;
use oxccl_benches::ways::Way;
use oxccl_perf::median;

use crate::{
    cell::Cell,
    contest::{Arena, Entry},
    libraries::{Library, Oxccl, Program, Transport},
    report::{Section, Verdict, or_dash, table, times_as_fast},
    results::{Column, Results, Role, paired},
};

/// What a way may cost over the raw call: a share of its time or, failing that, nanoseconds.
fn allowance(way: Way) -> Option<(f64, Option<f64>)> {
    match way {
        Way::Raw => None,
        Way::Typed => Some((0.03, Some(10.0))),
        Way::Closure | Way::Struct => Some((0.1, None)),
        Way::Serialised => Some((1.0, None)),
    }
}

pub(super) fn measure(arena: &Arena) -> Result<Section> {
    let cell = Cell::named("integer", true);
    let mut libraries = arena.options.peers()?;
    libraries.push(Library::Oxccl(Oxccl { program: Program::C, ..Oxccl::default() }));
    let mut columns: Vec<_> = libraries.iter().map(Column::of).collect();
    let mut entries: Vec<_> = (0..libraries.len()).map(|team| Entry { team, cell }).collect();
    // One job takes every way's turns, so that they differ in nothing else.
    let rust = libraries.len();
    libraries.push(Library::Oxccl(Oxccl::default()));
    for way in Way::ALL {
        columns.push(Column {
            name: format!("oxccl, {}", way.name()),
            ..Column::of(&libraries[rust])
        });
        entries.push(Entry { team: rust, cell: Cell::named(way.name(), true) });
    }

    // The margins are narrow.
    let rounds = 5 * usize::from(arena.options.rounds);
    let mut contest = arena.start(libraries, (2, Transport::Shm), &[cell])?;
    for (column, turns) in columns.iter_mut().zip(contest.time(&entries, rounds)?) {
        column.times.push(turns);
    }
    let (crowded, dropped) = (contest.crowded, contest.dropped());
    let results = Results { cells: vec![cell], columns, rounds, crowded, dropped };

    let ways = &results.columns[rust..];
    let judge = |(way, column): (Way, &Column)| judge(way, &column.times[0], &ways[0].times[0]);
    let verdicts = Way::ALL.into_iter().zip(ways).filter_map(judge).collect();
    Ok(Section { text: text(&results), verdicts, dropped: results.dropped, ..Section::default() })
}

fn judge(way: Way, times: &[f64], raw: &[f64]) -> Option<Verdict> {
    let (share_allowed, time_allowed) = allowance(way)?;
    let share = paired(times, raw, |own, raw| own / raw - 1.0)?;
    let time = paired(times, raw, |own, raw| 1e3 * (own - raw))?;
    let or_time = time_allowed.map(|time| format!(" or {time:+} ns")).unwrap_or_default();
    Some(Verdict {
        subject: way.name().into(),
        figure: format!("{:+.1}% over raw, {time:+.0} ns", 100.0 * share),
        target: format!("{:+.0}%{or_time}", 100.0 * share_allowed),
        met: Some(share <= share_allowed || time_allowed.is_some_and(|allowed| time <= allowed)),
    })
}

fn text(results: &Results) -> String {
    let mut lines = vec![["", "Time", "Ratio"].map(String::from).to_vec()];
    for column in &results.columns {
        let time = median(&column.times[0]).map(|time| format!("{:.0}", 1e3 * time));
        let ratio = match column.role {
            Role::Peer => String::new(),
            _ => or_dash(results.leads(column)[0].map(times_as_fast)),
        };
        lines.push(vec![column.name.clone(), or_dash(time), ratio]);
    }
    format!(
        "Nanoseconds a call on the slower of 2 ranks, median of {} rounds.\n\
         Ratio: the best peer's time over oxccl's, median of paired rounds.\n\n{}",
        results.rounds,
        table(&lines, 1),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_typed_call_may_be_excused_by_nanoseconds() {
        let met = |way, own: f64, raw: f64| judge(way, &[own], &[raw]).unwrap().met.unwrap();
        assert!(met(Way::Typed, 0.059, 0.05) && met(Way::Typed, 1.02, 1.0));
        assert!(!met(Way::Typed, 0.211, 0.2) && !met(Way::Closure, 0.059, 0.05));
        assert!(met(Way::Serialised, 0.39, 0.2) && !met(Way::Serialised, 0.41, 0.2));
    }
}
