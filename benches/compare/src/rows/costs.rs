//! The rows that compare oxccl with itself.

use std::time::Duration;

use anyhow::Result;

use super::both_apis;
use crate::cell::BenchCase;
use crate::libraries::{JobTransport, Library, Oxccl};
use crate::options::SIZES;
use crate::report::{Section, TargetResult, or_dash, table};
use crate::results::RatioSummary;
use crate::runner::Runner;

/// The cost of reproducible sums. Two ranks can add in only one order, so this also runs with 8.
pub(super) fn reproducible(runner: &Runner) -> Result<Section> {
    const LIMIT: f64 = 0.1;
    let settings = vec![("OXCCL_REPRODUCIBLE".into(), "1".into())];
    let libraries = [Oxccl::default(), Oxccl { settings, ..Oxccl::default() }].map(Library::Oxccl);
    let mut texts = Vec::new();
    let mut target_results = Vec::new();
    for ranks in [2, 8] {
        let cells = BenchCase::grid(&["all_reduce"], SIZES, ranks);
        let results = runner.compare(libraries.to_vec(), (ranks, JobTransport::Shm), cells)?;
        let gains = RatioSummary::of(&results.gains(&results.columns[1]));
        let gains = gains.expect("oxccl is never dropped");
        let [mean, highest] = [gains.geometric_mean, gains.lowest].map(|gain| 1.0 / gain - 1.0);
        let cell = results.cells[gains.at];
        texts.push(format!("{ranks} ranks. {}", Section::of(&results).text));
        target_results.push(TargetResult {
            subject: format!("{ranks} ranks"),
            figure: format!("mean {}; most {}, at {cell}", excess(mean), excess(highest)),
            target: format!("most {}", excess(LIMIT)),
            met: Some(highest <= LIMIT),
        });
    }
    Ok(Section { text: texts.join("\n"), target_results, ..Section::default() })
}

fn excess(share: f64) -> String {
    format!("{:+.1}%", 100.0 * share)
}

pub(super) fn idle(runner: &Runner) -> Result<Section> {
    /// The largest fraction of a core that `top` shows as zero.
    const LIMIT: f64 = 0.0005;
    let options = runner.options;
    // With the default options, this covers several heartbeats.
    let span = 20 * u32::from(options.rounds) * Duration::from_millis(options.turn_ms.into());
    let percent = |share: f64| format!("{:.4}%", 100.0 * share);

    let libraries = both_apis(runner, false);
    let names = libraries.iter().map(Library::name);
    let mut lines = vec![[String::new()].into_iter().chain(names).collect::<Vec<_>>()];
    let mut target_results = Vec::new();
    for (transport, name) in
        [(JobTransport::Shm, "shared memory"), (JobTransport::Tcp, "loopback TCP")]
    {
        let cells = BenchCase::grid(&["all_reduce"], &[1 << 20], 2);
        let shares =
            runner.start(libraries.clone(), (2, transport), &cells)?.idle(cells[0], span)?;
        let figures = shares.iter().map(|share| or_dash(share.map(percent)));
        lines.push([name.to_owned()].into_iter().chain(figures).collect());
        let highest = shares[..2].iter().flatten().copied().reduce(f64::max);
        target_results.push(TargetResult {
            subject: name.into(),
            figure: format!("{} of a core", or_dash(highest.map(percent))),
            target: format!("under {}%", 100.0 * LIMIT),
            met: highest.map(|highest| highest < LIMIT),
        });
    }
    let text = format!(
        "The share of a core that the busier of 2 ranks used, in the {span:?} after an \
         all-reduce.\n\n{}",
        table(&lines, 1),
    );
    Ok(Section { text, target_results, ..Section::default() })
}
