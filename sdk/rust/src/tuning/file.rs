//! The tuning file: JSON, which `docs/algorithms.md` describes.

use std::path::Path;

use oxccl_abi::{Collective, LinkCost, Protocol};
use oxccl_plan::{Measured, Table};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Versioned {
    oxccl_tuning: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    oxccl_tuning: u64,
    ranks: usize,
    hosts: usize,
    shared_memory: bool,
    links: Links,
    winners: Vec<Winner>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Links {
    memory: Option<Link>,
    loopback: Option<Link>,
    network: Option<Link>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Link {
    latency: f64,
    overhead: f64,
    bandwidth: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Winner {
    collective: String,
    bytes: usize,
    algorithm: String,
    protocol: String,
    chunk_bytes: usize,
}

pub(crate) fn load(path: &Path) -> Result<Table> {
    let read = || {
        let bytes = oxccl_settings::read_file(path, 1).map_err(|e| e.to_string())?;
        let text = str::from_utf8(&bytes).map_err(|e| format!("it is not UTF-8: {e}"))?;
        parse(text.trim_start_matches('\u{feff}'))
    };
    read().map_err(|why| {
        Error::new(
            ErrorKind::Startup,
            format!("cannot use the tuning file {}: {why}", path.display()),
        )
    })
}

pub(super) fn text(table: &Table) -> String {
    let link = |link: Option<LinkCost>| {
        link.map(|LinkCost { latency, overhead, bandwidth }| Link { latency, overhead, bandwidth })
    };
    let winner = |measured: &Measured| Winner {
        collective: measured.collective.name().into(),
        bytes: measured.bytes,
        algorithm: measured.algorithm.clone(),
        protocol: measured.protocol.name().into(),
        chunk_bytes: measured.chunk_bytes,
    };
    let (ranks, hosts, shared_memory) = table.shape;
    let links = Links {
        memory: link(table.memory),
        loopback: link(table.loopback),
        network: link(table.network),
    };
    let winners = table.winners.iter().map(winner).collect();
    let stored = Stored { oxccl_tuning: VERSION, ranks, hosts, shared_memory, links, winners };
    serde_json::to_string_pretty(&stored).expect("it has no maps") + "\n"
}

fn parse(text: &str) -> std::result::Result<Table, String> {
    let Versioned { oxccl_tuning: version } =
        serde_json::from_str(text).map_err(|e| e.to_string())?;
    if version != VERSION {
        return Err(format!(
            "it has version {version}, and this oxccl reads {VERSION}; run `oxccl tune` again"
        ));
    }
    let stored: Stored = serde_json::from_str(text).map_err(|e| e.to_string())?;
    let link = |name: &str, link: Option<Link>| match link {
        Some(Link { latency, overhead, bandwidth })
            if latency >= 0.0 && overhead >= 0.0 && bandwidth > 0.0 =>
        {
            Ok(Some(LinkCost { latency, overhead, bandwidth }))
        }
        Some(_) => Err(format!("link {name:?} needs a bandwidth above 0, and no negative time")),
        None => Ok(None),
    };
    let winner = |Winner { collective, bytes, algorithm, protocol, chunk_bytes }| {
        let collective = named(Collective::ALL, Collective::name, &collective)?;
        let protocol = named(Protocol::ALL, Protocol::name, &protocol)?;
        Ok::<_, String>(Measured { collective, bytes, algorithm, protocol, chunk_bytes })
    };
    Ok(Table {
        memory: link("memory", stored.links.memory)?,
        loopback: link("loopback", stored.links.loopback)?,
        network: link("network", stored.links.network)?,
        shape: (stored.ranks, stored.hosts, stored.shared_memory),
        winners: stored.winners.into_iter().map(winner).collect::<std::result::Result<_, _>>()?,
    })
}

fn named<T: Copy>(
    all: &[T],
    name: fn(T) -> &'static str,
    text: &str,
) -> std::result::Result<T, String> {
    let found = all.iter().copied().find(|&one| name(one).eq_ignore_ascii_case(text));
    let names = || all.iter().map(|&one| name(one)).collect::<Vec<_>>().join(", ");
    found.ok_or_else(|| format!("{text:?} is none of: {}", names()))
}
