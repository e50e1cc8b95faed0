//! `oxccl info`.

use std::io::{self, Write};

use oxccl::Config;
use oxccl_context::{DeviceInfo, HostInfo, info};
use oxccl_log::printable;

use crate::{
    print::{cell, json, print, table},
    print_error,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

impl Args {
    pub(crate) fn execute(self) -> u8 {
        let Ok(info) = info(&Config::new().0).map_err(print_error) else { return 1 };
        let status = print(|out| if self.json { json(out, &info) } else { tables(out, &info) });
        info.errors.iter().for_each(print_error);
        status.max(u8::from(!info.errors.is_empty()))
    }
}

fn tables(out: &mut dyn Write, info: &HostInfo) -> io::Result<()> {
    let plugins = info.plugins.iter().map(|plugin| {
        let state = plugin.unused.clone().unwrap_or_else(|| "available".into());
        vec![cell(&plugin.name), cell(&plugin.kind), plugin.origin.clone(), state]
    });
    table(out, ["Plugin", "Kind", "Origin", "State"], plugins)?;

    let label = |(index, device): (usize, &DeviceInfo)| {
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
