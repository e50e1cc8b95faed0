//! The rows that hold oxccl against itself.

use std::time::Duration;

use anyhow::Result;

use super::both_apis;
use crate::cell::Cell;
use crate::contest::Arena;
use crate::libraries::{Library, Oxccl, Transport};
use crate::options::SIZES;
use crate::report::{Section, Verdict, or_dash, table};
use crate::results::Summary;

/// Two ranks have only one order to add in, so this also runs with more.
pub(super) fn reproducible(arena: &Arena) -> Result<Section> {
    const LIMIT: f64 = 0.1;
    let settings = vec![("OXCCL_REPRODUCIBLE".into(), "1".into())];
    let libraries = [Oxccl::default(), Oxccl { settings, ..Oxccl::default() }].map(Library::Oxccl);
    let (mut texts, mut verdicts) = (Vec::new(), Vec::new());
    for ranks in [2, 8] {
        let cells = Cell::grid(&["all_reduce"], SIZES, ranks);
        let results = arena.race(libraries.to_vec(), (ranks, Transport::Shm), cells)?;
        let gains = Summary::of(&results.gains(&results.columns[1]));
        let gains = gains.expect("oxccl is never dropped");
        let [mean, most] = [gains.geometric_mean, gains.lowest].map(|gain| 1.0 / gain - 1.0);
        let cell = results.cells[gains.at];
        texts.push(format!("{ranks} ranks. {}", Section::of(&results).text));
        verdicts.push(Verdict {
            subject: format!("{ranks} ranks"),
            figure: format!("mean {}; most {}, at {cell}", excess(mean), excess(most)),
            target: format!("most {}", excess(LIMIT)),
            met: Some(most <= LIMIT),
        });
    }
    Ok(Section { text: texts.join("\n"), verdicts, ..Section::default() })
}

fn excess(share: f64) -> String {
    format!("{:+.1}%", 100.0 * share)
}

pub(super) fn idle(arena: &Arena) -> Result<Section> {
    /// The share of a core that `top` shows as nothing.
    const LIMIT: f64 = 0.0005;
    let options = arena.options;
    // By default that is long enough for several heartbeats.
    let span = 20 * u32::from(options.rounds) * Duration::from_millis(options.turn_ms.into());
    let percent = |share: f64| format!("{:.4}%", 100.0 * share);

    let libraries = both_apis(arena, false);
    let names = libraries.iter().map(Library::name);
    let mut lines = vec![[String::new()].into_iter().chain(names).collect::<Vec<_>>()];
    let mut verdicts = Vec::new();
    for (transport, name) in [(Transport::Shm, "shared memory"), (Transport::Tcp, "loopback TCP")] {
        let cells = Cell::grid(&["all_reduce"], &[1 << 20], 2);
        let shares =
            arena.start(libraries.clone(), (2, transport), &cells)?.idle(cells[0], span)?;
        let figures = shares.iter().map(|share| or_dash(share.map(percent)));
        lines.push([name.to_owned()].into_iter().chain(figures).collect());
        let most = shares[..2].iter().flatten().copied().reduce(f64::max);
        verdicts.push(Verdict {
            subject: name.into(),
            figure: format!("{} of a core", or_dash(most.map(percent))),
            target: format!("under {}%", 100.0 * LIMIT),
            met: most.map(|most| most < LIMIT),
        });
    }
    let text = format!(
        "The share of a core that the busier of 2 ranks used, in the {span:?} after an all-reduce.\n\n{}",
        table(&lines, 1),
    );
    Ok(Section { text, verdicts, ..Section::default() })
}
