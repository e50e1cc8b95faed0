//! `oxccl info`.

use std::io::{self, ErrorKind, Write};

use oxccl::{Config, Info};

use crate::complain;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

impl Args {
    pub(crate) fn execute(self) -> u8 {
        let Ok(info) = Config::new().info().map_err(complain) else { return 1 };
        let out = &mut io::BufWriter::new(io::stdout().lock());
        let printed = if self.json { json(out, &info) } else { tables(out, &info) };
        match printed.and_then(|()| out.flush()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                complain(format_args!("cannot print: {error}"));
                1
            }
            _ => 0,
        }
    }
}

fn json(out: &mut impl Write, info: &Info) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, info)?;
    writeln!(out)
}

fn tables(out: &mut impl Write, info: &Info) -> io::Result<()> {
    let plugins = info.plugins.iter().map(|plugin| {
        let state = plugin.unused.clone().unwrap_or_else(|| "available".into());
        vec![cell(&plugin.name), cell(&plugin.kind), plugin.origin.clone(), state]
    });
    table(out, ["Plugin", "Kind", "Origin", "State"], plugins)?;

    let label = |(index, device): (usize, &oxccl::DeviceInfo)| {
        let before = info.devices[..index].iter().filter(|other| other.kind == device.kind);
        format!("{}{}", device.kind.to_uppercase(), before.count())
    };
    let labels: Vec<String> = info.devices.iter().enumerate().map(label).collect();
    let devices = labels.iter().zip(&info.devices).map(|(label, d)| {
        let rails = Some(d.rails.join(" ")).filter(|rails| !rails.is_empty());
        let facts = [cell(&d.network), cell(&d.bus_id), cell(&d.numa_node), cell(&d.speed)];
        [&[label.clone(), d.name.clone()][..], &facts, &[cell(&rails)]].concat()
    });
    writeln!(
        out,
        "\nTopology file: {}\n",
        printable(info.topology_file.as_deref().unwrap_or("none"))
    )?;
    table(out, ["Device", "Name", "Network", "Bus id", "NUMA", "Mb/s", "Rails"], devices)?;

    let distances = labels
        .iter()
        .zip(&info.distances)
        .map(|(label, row)| [label.clone()].into_iter().chain(row.iter().map(cell)).collect());
    writeln!(out)?;
    table(out, ["Distance"].into_iter().chain(labels.iter().map(String::as_str)), distances)?;

    let settings = info.settings.iter().map(|setting| {
        let value = setting.value.as_ref().unwrap_or(&setting.default);
        vec![setting.name.clone(), value.clone(), setting.source.clone()]
    });
    writeln!(out)?;
    table(out, ["Setting", "Value", "Source"], settings)
}

fn cell(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or_else(|| "-".into(), ToString::to_string)
}

/// Text that cannot break a line or steer a terminal.
fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

fn table<'a>(
    out: &mut impl Write,
    heads: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = Vec<String>>,
) -> io::Result<()> {
    /// A cell wider than this pushes its own row along, and no other.
    const WIDEST: usize = 60;
    let rows = rows.map(|row| row.iter().map(|cell| printable(cell)).collect());
    let rows: Vec<Vec<String>> =
        [heads.into_iter().map(Into::into).collect()].into_iter().chain(rows).collect();
    let width = |column: usize| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|&width| width <= WIDEST).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        let line: String =
            row.iter().zip(&widths).map(|(cell, &w)| format!("{cell:w$}  ")).collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
