//! The chart of `--plot`.

use std::io;
use std::path::Path;

use oxccl_chart::{Curve, Curves, Panel, file};

use crate::results::SizeResult;
use crate::{Error, PerfOptions};

pub(crate) struct Plot<'a> {
    path: &'a Path,
    /// Two for each series so far: out of place, and in place.
    curves: Vec<Curve>,
}

/// Checks that a chart could be written, and leaves nothing behind.
pub(crate) fn check_writable(path: &Path) -> Result<(), Error> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) {
        return Err(Error::Options(format!("--plot writes a PNG, so {path:?} must end in .png")));
    }
    file::check(path).map_err(unwritable(path))
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Plot { path: path.to_owned(), cause }
}

impl<'a> Plot<'a> {
    pub(crate) fn new(path: &'a Path) -> Self {
        Self { path, curves: Vec::new() }
    }

    pub(crate) fn add(&mut self, row: &SizeResult) {
        let mut series = row.series.data_type.name().to_owned();
        if row.series.collective.reduces() {
            series += &format!(" {}", row.operator_name());
        }
        if row.series.collective.is_rooted() {
            series += &format!(", root {}", row.root());
        }
        for (placement, figures) in
            [("out of place", &row.out_of_place), ("in place", &row.in_place)]
        {
            let name = format!("{series}, {placement}");
            let point = (row.bytes, [figures.microseconds, figures.bus_bandwidth]);
            match self.curves.iter_mut().find(|curve| curve.name == name) {
                Some(curve) => curve.points.push(point),
                None => self.curves.push(Curve { name, points: vec![point] }),
            }
        }
    }

    pub(crate) fn save(&self, options: &PerfOptions, ranks: usize) -> Result<(), Error> {
        let title = format!("{}, {ranks} ranks", options.collective);
        let panels = [
            Panel { title: "Time (µs)", logarithmic: true },
            Panel { title: "Bus bandwidth (GB/s)", logarithmic: false },
        ];
        let notes = [options.command_line.join(" ")];
        let chart = Curves { title: &title, notes: &notes, panels, curves: &self.curves };
        file::save(self.path, &chart.png()).map_err(unwritable(self.path))
    }
}
