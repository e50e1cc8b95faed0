//! Tables and JSON on standard output.

use std::io::{self, ErrorKind, Write};

use oxccl_log::printable;

use crate::print_error;

/// Prints what `write` writes, and returns the status to exit with.
pub(crate) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> u8 {
    let out = &mut io::BufWriter::new(io::stdout().lock());
    match write(out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            print_error(format_args!("cannot print: {error}"));
            1
        }
        _ => 0,
    }
}

pub(crate) fn json(out: &mut dyn Write, value: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}

pub(crate) fn cell(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or_else(|| "-".into(), ToString::to_string)
}

pub(crate) fn table<'a>(
    out: &mut dyn Write,
    headings: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = Vec<String>>,
) -> io::Result<()> {
    /// A cell wider than this shifts only its own row.
    const MAX_WIDTH: usize = 60;
    let rows = rows.map(|row| row.iter().map(|cell| printable(cell)).collect());
    let rows: Vec<Vec<String>> =
        [headings.into_iter().map(Into::into).collect()].into_iter().chain(rows).collect();
    let width = |column: usize| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|&width| width <= MAX_WIDTH).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        let line: String =
            row.iter().zip(&widths).map(|(cell, &w)| format!("{cell:w$}  ")).collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
