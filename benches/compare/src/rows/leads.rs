//! The rows that hold oxccl against its peers, or against the wire.

use anyhow::{Result, ensure};
use oxccl_perf::median;

use super::both_apis;
use crate::{
    cell::{COLLECTIVES, Cell},
    contest::Arena,
    isolation::on_cores,
    libraries::{HOST_LINK_BITS, Library, Oxccl, Program, Transport},
    options::SIZES,
    report::{Section, Verdict, microseconds, or_dash, times_as_fast},
    results::{Column, Results, Role, Summary},
};

/// A table beside the MPI libraries, on 2 cores.
pub(super) struct Lead {
    ranks: usize,
    transport: Transport,
    shared_buffers: bool,
    collectives: &'static [&'static str],
    sizes: &'static [usize],
    /// The targets for the ratios' geometric mean, and for the lowest.
    targets: (f64, f64),
}

pub(super) const ALL_REDUCE: Lead = Lead {
    ranks: 2,
    transport: Transport::Shm,
    shared_buffers: false,
    collectives: &["all_reduce"],
    sizes: SIZES,
    targets: (1.4, 1.0),
};
pub(super) const SHARED: Lead = Lead {
    shared_buffers: true,
    sizes: &[64 << 10, 1 << 20, 16 << 20],
    targets: (2.2, 1.8),
    ..ALL_REDUCE
};
pub(super) const OTHERS: Lead =
    Lead { collectives: COLLECTIVES.split_at(1).1, targets: (1.2, 0.9), ..ALL_REDUCE };
pub(super) const TCP: Lead = Lead { transport: Transport::Tcp, targets: (1.2, 0.95), ..ALL_REDUCE };
pub(super) const CROWDED: Lead = Lead { ranks: 8, targets: (1.3, 1.0), ..ALL_REDUCE };

impl Lead {
    pub(super) fn measure(&self, arena: &Arena) -> Result<Section> {
        let libraries = [arena.options.peers()?, both_apis(arena, self.shared_buffers)].concat();
        let cells = Cell::grid(self.collectives, self.sizes, self.ranks);
        let results = on_cores(2, || arena.race(libraries, (self.ranks, self.transport), cells))?;

        let leads: Vec<_> = results.with_role(Role::Own).map(|own| results.leads(own)).collect();
        let lowest = |(at, cell): (usize, &Cell)| {
            (cell.size(), leads.iter().filter_map(|leads| leads[at]).reduce(f64::min))
        };
        let mut section = Section::of(&results);
        section.lacking.extend(arena.options.peers_left_out());
        Ok(Section {
            verdicts: results.with_role(Role::Own).map(|own| self.judge(&results, own)).collect(),
            leads: results.cells.iter().enumerate().map(lowest).collect(),
            ..section
        })
    }

    fn judge(&self, results: &Results, own: &Column) -> Verdict {
        let (leads, (mean, least)) = (results.leads(own), self.targets);
        // A cell with no peer might have been the lowest.
        let summary = Summary::of(&leads).filter(|_| leads.iter().all(Option::is_some));
        let describe = |&Summary { geometric_mean, lowest, at }: &Summary| {
            format!("mean {geometric_mean:.2}x; lowest {lowest:.2}x, at {}", results.cells[at])
        };
        Verdict {
            subject: own.name.clone(),
            figure: summary.as_ref().map_or("a cell has no peer".into(), describe),
            target: format!("{mean:.2}x; {least:.2}x"),
            met: summary.map(|it| it.geometric_mean >= mean && it.lowest >= least),
        }
    }
}

pub(super) fn hosts(arena: &Arena) -> Result<Section> {
    const HOSTS: usize = 4;
    const TARGET: f64 = 0.9;
    let cells = Cell::grid(&["all_reduce"], &[16 << 20], HOSTS);
    let results = arena.race(both_apis(arena, false), (HOSTS, Transport::Hosts), cells)?;
    let share_of = |own: &Column| {
        let time = median(&own.times[0])?;
        Some(bus_bits(results.cells[0].bytes(), HOSTS, time) / HOST_LINK_BITS)
    };
    let is_possible = results.columns.iter().filter_map(share_of).all(|share| share <= 1.0);
    ensure!(is_possible, "the data moved faster than the links can, so it did not cross them");
    let judge = |own: &Column| {
        let share = share_of(own);
        let describe = |share: f64| format!("bus bandwidth at {:.1}% of the link", 100.0 * share);
        Verdict {
            subject: own.name.clone(),
            figure: or_dash(share.map(describe)),
            target: format!("{:.0}%", 100.0 * TARGET),
            met: share.map(|share| share >= TARGET),
        }
    };
    let verdicts = results.with_role(Role::Own).map(judge).collect();
    Ok(Section { verdicts, ..Section::of(&results) })
}

/// The bits a second that each rank must send, at the least, to all-reduce in that time.
fn bus_bits(bytes: usize, ranks: usize, microseconds: f64) -> f64 {
    8e6 * (2 * (ranks - 1) * bytes) as f64 / ranks as f64 / microseconds
}

pub(super) fn torch(arena: &Arena) -> Result<Section> {
    const TARGETS: [(usize, f64); 4] =
        [(8, 10.0), (64 << 10, 10.0), (1 << 20, 3.0), (16 << 20, 3.0)];
    let python = &arena.options.python;
    let gloo = |pinned| Library::Gloo { python: python.clone(), pinned };
    let oxccl = Oxccl { program: Program::Torch(python.clone()), ..Oxccl::default() };
    let mut cells = Cell::grid(&["all_reduce"], &TARGETS.map(|(size, _)| size), 2);
    cells.push(Cell::named("ddp_step", false));
    let libraries = vec![gloo(true), gloo(false), Library::Oxccl(oxccl)];
    let results = arena.race(libraries, (2, Transport::Shm), cells)?;

    let own = &results.columns[2];
    let judge = |(at, lead): (usize, Option<f64>)| {
        let target = TARGETS.get(at).map(|&(_, target)| target);
        let time = or_dash(median(&own.times[at]).map(microseconds));
        Verdict {
            subject: results.cells[at].to_string(),
            figure: format!("{}, in {time} µs", or_dash(lead.map(times_as_fast))),
            target: or_dash(target.map(|target| format!("{target}x"))),
            met: lead.zip(target).map(|(lead, target)| lead >= target),
        }
    };
    let verdicts = results.leads(own).into_iter().enumerate().map(judge).collect();
    Ok(Section { verdicts, ..Section::of(&results) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::results;

    #[test]
    fn a_row_is_met_by_its_mean_and_its_lowest_cell_together() {
        let met = |peer: &[&[f64]]| {
            let results = results(&[(Role::Own, &[&[1.0], &[1.0]]), (Role::Peer, peer)]);
            ALL_REDUCE.judge(&results, &results.columns[0]).met
        };
        assert_eq!(met(&[&[1.0], &[2.0]]), Some(true));
        assert_eq!(met(&[&[1.0], &[1.9]]), Some(false));
        assert_eq!(met(&[&[0.99], &[9.0]]), Some(false));
        assert_eq!(met(&[&[9.0], &[]]), None);
    }

    #[test]
    fn each_of_four_ranks_sends_the_buffer_one_and_a_half_times() {
        assert_eq!(bus_bits(1_000_000, 4, 12_000.0), 1e9);
    }
}
