//! Turns times into ratios, and prints them.

use crate::contest::{Column, Results};
use crate::options::{Options, Transport};

pub(crate) fn markdown(options: &Options, results: &Results) -> String {
    let Results { cells, columns, .. } = results;
    let own: Vec<_> = columns.iter().filter(|column| !column.is_peer).collect();
    let leads: Vec<Vec<_>> = own
        .iter()
        .map(|own| (0..cells.len()).map(|cell| lead(own, columns, cell)).collect())
        .collect();

    let mut titles = vec![String::new()];
    titles.extend(columns.iter().map(|column| column.name.to_owned()));
    titles.extend(own.iter().map(|own| own.name.replace("oxccl", "Ratio")));
    let mut rows = vec![titles];
    for (index, cell) in cells.iter().enumerate() {
        let time = |column: &Column| column.times.get(index).map(|turns| median(turns.clone()));
        let times = columns.iter().map(|column| time(column).map(microseconds));
        let ratios = leads.iter().map(|leads| leads[index].map(|lead| format!("{lead:.2}x")));
        let figures = times.chain(ratios).map(|text| text.unwrap_or("-".to_owned()));
        rows.push([cell.to_string()].into_iter().chain(figures).collect());
    }

    let mut text = format!(
        "f32 on {} {} ranks over {}. Microseconds a call on the slowest rank, median of {} rounds.\n\
         Ratio: the best peer's time over oxccl's, median of paired rounds; above 1, oxccl leads.\n\n{}\n",
        options.ranks(),
        if results.pinned { "pinned" } else { "oversubscribed" },
        if options.transport == Transport::Shm { "shared memory" } else { "loopback TCP" },
        options.rounds,
        table(&rows),
    );
    for (own, leads) in own.iter().zip(&leads) {
        if let Some((mean, worst, cell)) = summary(leads) {
            let (name, cell) = (own.name, cells[cell]);
            text += &format!("- {name}: geometric mean {mean:.2}x; worst {worst:.2}x, at {cell}\n");
        }
    }
    text.extend(results.not_installed.iter().map(|name| format!("- {name} is not installed\n")));
    text.extend(results.dropped.iter().map(|note| format!("- {note}\n")));
    text
}

/// How many times faster `own` is in a cell than the peer that does best against it.
fn lead(own: &Column, columns: &[Column], cell: usize) -> Option<f64> {
    let peers = columns.iter().filter(|column| column.is_peer);
    let paired = |peer: &Vec<f64>| {
        median(peer.iter().zip(&own.times[cell]).map(|(peer, own)| peer / own).collect())
    };
    peers.filter_map(|peer| peer.times.get(cell)).map(paired).reduce(f64::min)
}

/// The geometric mean, and the worst lead with its cell.
fn summary(leads: &[Option<f64>]) -> Option<(f64, f64, usize)> {
    let known: Vec<_> = (0..leads.len()).filter_map(|cell| Some((leads[cell]?, cell))).collect();
    let &(worst, cell) = known.iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
    let mean_log = known.iter().map(|(lead, _)| lead.ln()).sum::<f64>() / known.len() as f64;
    Some((mean_log.exp(), worst, cell))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// At least three significant digits.
fn microseconds(time: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&bound| time < bound).count();
    format!("{time:.decimals$}")
}

/// The first row holds the titles, and the first column the labels.
fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).fold(3, usize::max);
    let line = |cell: &dyn Fn(usize, usize) -> String| {
        let cells: Vec<_> = (0..rows[0].len()).map(|column| cell(column, width(column))).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let row = |row: &Vec<String>| {
        line(&|column, width| match column {
            0 => format!("{:<width$}", row[column]),
            _ => format!("{:>width$}", row[column]),
        })
    };
    let rule = line(&|column, width| format!("{:->width$}", if column == 0 { "" } else { ":" }));
    [row(&rows[0]), rule].into_iter().chain(rows[1..].iter().map(row)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn column(is_peer: bool, times: &[&[f64]]) -> Column {
        Column { name: "", is_peer, times: times.iter().map(|turns| turns.to_vec()).collect() }
    }

    #[test]
    fn a_lead_pairs_rounds_and_is_over_the_best_peer_still_running() {
        // The machine slows tenfold during the second round.
        let columns = [
            column(false, &[&[1.0, 1.0, 10.0], &[1.0; 3], &[1.0; 3]]),
            column(true, &[&[2.0, 20.0, 20.0]]),
            column(true, &[&[3.0, 3.0, 30.0], &[5.0; 3]]),
        ];
        let leads = [0, 1, 2].map(|cell| lead(&columns[0], &columns, cell));
        assert_eq!(leads, [Some(2.0), Some(5.0), None]);
    }

    #[test]
    fn the_summary_leaves_out_cells_with_no_peer() {
        let (mean, worst, cell) = summary(&[Some(8.0), None, Some(0.5)]).unwrap();
        assert!((mean - 2.0).abs() < 1e-12);
        assert_eq!((worst, cell), (0.5, 2));
        assert_eq!(summary(&[None]), None);
    }
}
