//! The tuning file: JSON, which `docs/algorithms.md` describes.

use oxccl_abi::{Collective, LinkCost, Protocol};
use serde::{Deserialize, Serialize};

use crate::{TunedChoice, TuningTable};

const VERSION: u64 = 1;

#[derive(Deserialize)]
struct VersionOnly {
    oxccl_tuning: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TuningFile {
    oxccl_tuning: u64,
    ranks: usize,
    hosts: usize,
    shared_memory: bool,
    links: StoredLinks,
    winners: Vec<StoredWinner>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredLinks {
    memory: Option<StoredLink>,
    loopback: Option<StoredLink>,
    network: Option<StoredLink>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredLink {
    latency: f64,
    overhead: f64,
    bandwidth: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredWinner {
    collective: String,
    bytes: usize,
    algorithm: String,
    protocol: String,
    chunk_bytes: usize,
}

/// Why a tuning file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TuningFileError {
    /// The file is not UTF-8.
    #[error("it is not UTF-8: {0}")]
    Encoding(#[from] std::str::Utf8Error),
    /// The file is not JSON with a tuning file's fields.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    /// The file has this unsupported version.
    #[error("it has version {0}, and this oxccl reads {VERSION}; run `oxccl tune` again")]
    Version(u64),
    /// The named link's costs are impossible.
    #[error("link {0:?} needs a bandwidth above 0, and no negative time")]
    InvalidLink(&'static str),
    /// A name is unknown. Holds the name and the valid names.
    #[error("{0:?} is none of: {1}")]
    Name(String, String),
}

impl TuningTable {
    /// Formats the table as a tuning file.
    pub fn to_file(&self) -> String {
        let link = |link: Option<LinkCost>| {
            link.map(|LinkCost { latency, overhead, bandwidth }| StoredLink {
                latency,
                overhead,
                bandwidth,
            })
        };
        let winner = |measured: &TunedChoice| StoredWinner {
            collective: measured.collective.name().into(),
            bytes: measured.bytes,
            algorithm: measured.algorithm.clone(),
            protocol: measured.protocol.name().into(),
            chunk_bytes: measured.chunk_bytes,
        };
        let (ranks, hosts, shared_memory) = self.shape;
        let links = StoredLinks {
            memory: link(self.memory),
            loopback: link(self.loopback),
            network: link(self.network),
        };
        let winners = self.winners.iter().map(winner).collect();
        let stored =
            TuningFile { oxccl_tuning: VERSION, ranks, hosts, shared_memory, links, winners };
        serde_json::to_string_pretty(&stored)
            .expect("a tuning file has no maps, so it always serialises")
            + "\n"
    }

    /// Parses a tuning file.
    pub fn from_file(bytes: &[u8]) -> Result<Self, TuningFileError> {
        let text = str::from_utf8(bytes)?.trim_start_matches('\u{feff}');
        let VersionOnly { oxccl_tuning: version } = serde_json::from_str(text)?;
        if version != VERSION {
            return Err(TuningFileError::Version(version));
        }
        let stored: TuningFile = serde_json::from_str(text)?;
        let link = |name, link: Option<StoredLink>| match link {
            Some(StoredLink { latency, overhead, bandwidth })
                if latency >= 0.0 && overhead >= 0.0 && bandwidth > 0.0 =>
            {
                Ok(Some(LinkCost { latency, overhead, bandwidth }))
            }
            Some(_) => Err(TuningFileError::InvalidLink(name)),
            None => Ok(None),
        };
        let winner = |StoredWinner { collective, bytes, algorithm, protocol, chunk_bytes }| {
            let collective = named(Collective::ALL, Collective::name, &collective)?;
            let protocol = named(Protocol::ALL, Protocol::name, &protocol)?;
            Ok::<_, TuningFileError>(TunedChoice {
                collective,
                bytes,
                algorithm,
                protocol,
                chunk_bytes,
            })
        };
        Ok(TuningTable {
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
