//! The tuning file: JSON, which `docs/algorithms.md` describes.

use oxccl_abi::{Collective, LinkCost, Protocol};
use serde::{Deserialize, Serialize};

use crate::{Measured, Table};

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

/// Why a tuning file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TuningFileError {
    /// It is not text.
    #[error("it is not UTF-8: {0}")]
    Encoding(#[from] std::str::Utf8Error),
    /// It is not the JSON of a tuning file.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    /// It is of this other version.
    #[error("it has version {0}, and this oxccl reads {VERSION}; run `oxccl tune` again")]
    Version(u64),
    /// The figures of this link are impossible.
    #[error("link {0:?} needs a bandwidth above 0, and no negative time")]
    Link(&'static str),
    /// This name is none of those.
    #[error("{0:?} is none of: {1}")]
    Name(String, String),
}

impl Table {
    /// The text of its tuning file.
    pub fn to_file(&self) -> String {
        let link = |link: Option<LinkCost>| {
            link.map(|LinkCost { latency, overhead, bandwidth }| Link {
                latency,
                overhead,
                bandwidth,
            })
        };
        let winner = |measured: &Measured| Winner {
            collective: measured.collective.name().into(),
            bytes: measured.bytes,
            algorithm: measured.algorithm.clone(),
            protocol: measured.protocol.name().into(),
            chunk_bytes: measured.chunk_bytes,
        };
        let (ranks, hosts, shared_memory) = self.shape;
        let links = Links {
            memory: link(self.memory),
            loopback: link(self.loopback),
            network: link(self.network),
        };
        let winners = self.winners.iter().map(winner).collect();
        let stored = Stored { oxccl_tuning: VERSION, ranks, hosts, shared_memory, links, winners };
        serde_json::to_string_pretty(&stored).expect("it has no maps") + "\n"
    }

    /// The table in a tuning file.
    pub fn from_file(bytes: &[u8]) -> Result<Self, TuningFileError> {
        let text = str::from_utf8(bytes)?.trim_start_matches('\u{feff}');
        let Versioned { oxccl_tuning: version } = serde_json::from_str(text)?;
        if version != VERSION {
            return Err(TuningFileError::Version(version));
        }
        let stored: Stored = serde_json::from_str(text)?;
        let link = |name, link: Option<Link>| match link {
            Some(Link { latency, overhead, bandwidth })
                if latency >= 0.0 && overhead >= 0.0 && bandwidth > 0.0 =>
            {
                Ok(Some(LinkCost { latency, overhead, bandwidth }))
            }
            Some(_) => Err(TuningFileError::Link(name)),
            None => Ok(None),
        };
        let winner = |Winner { collective, bytes, algorithm, protocol, chunk_bytes }| {
            let collective = named(Collective::ALL, Collective::name, &collective)?;
            let protocol = named(Protocol::ALL, Protocol::name, &protocol)?;
            Ok::<_, TuningFileError>(Measured {
                collective,
                bytes,
                algorithm,
                protocol,
                chunk_bytes,
            })
        };
        Ok(Table {
            memory: link("memory", stored.links.memory)?,
            loopback: link("loopback", stored.links.loopback)?,
            network: link("network", stored.links.network)?,
            shape: (stored.ranks, stored.hosts, stored.shared_memory),
            winners: stored.winners.into_iter().map(winner).collect::<Result<_, _>>()?,
        })
    }
}

fn named<T: Copy>(
    all: &[T],
    name: fn(T) -> &'static str,
    text: &str,
) -> Result<T, TuningFileError> {
    let found = all.iter().copied().find(|&one| name(one).eq_ignore_ascii_case(text));
    let names = || all.iter().map(|&one| name(one)).collect::<Vec<_>>().join(", ");
    found.ok_or_else(|| TuningFileError::Name(text.into(), names()))
}
