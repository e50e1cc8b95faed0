//! Turns settings into the rules by which algorithms are chosen.

use oxccl_plan::{Alias, Chooser};
use oxccl_settings::Settings;

use crate::{Error, ErrorKind, Result, plugins::Catalogue, tuning};

/// NCCL's names that are not also ours. All but the first need hardware of NCCL's own, and asking
/// for one is no mistake.
const NCCL_NAMES: [Alias; 5] = [
    ("PAT", Some("circulant")),
    ("CollNetDirect", None),
    ("CollNetChain", None),
    ("NVLS", None),
    ("NVLSTree", None),
];

pub(crate) struct Planner {
    pub(crate) chooser: Chooser,
    /// All that steers it, by name, for the ranks of a job to compare.
    pub(crate) agreed: Vec<(String, String)>,
}

impl Planner {
    /// Starts the algorithms in `catalogue`.
    pub(crate) fn among(catalogue: &mut Catalogue, settings: &Settings) -> Result<Self> {
        let mut chooser = catalogue.start_algorithms()?;
        let refuse = |name: &'static str| {
            move |why: String| {
                Error::new(ErrorKind::Startup, format!("in OXCCL_{name} or NCCL_{name}, {why}"))
            }
        };
        let [algo, proto] =
            [&settings.algo, &settings.proto].map(|text| text.as_deref().unwrap_or(""));
        let algo = chooser.limit_algorithms(algo, &NCCL_NAMES).map_err(refuse("ALGO"))?;
        let proto = chooser.limit_protocols(proto).map_err(refuse("PROTO"))?;
        (chooser.chunk_bytes, chooser.reproducible) = (settings.chunk_bytes, settings.reproducible);
        let mut tuning = String::new();
        if let Some(path) = &settings.tuning_file {
            chooser.table = tuning::load(path)?;
            let hash = blake3::hash(format!("{:?}", chooser.table).as_bytes());
            tuning = format!("a file whose contents hash to {:.12}", hash.to_hex());
        }
        let agreed = [
            ("OXCCL_ALGO or NCCL_ALGO", algo),
            ("OXCCL_PROTO or NCCL_PROTO", proto),
            (
                "OXCCL_CHUNK_BYTES",
                settings.chunk_bytes.map(|bytes| bytes.to_string()).unwrap_or_default(),
            ),
            ("OXCCL_REPRODUCIBLE", u8::from(settings.reproducible).to_string()),
            ("OXCCL_TUNING_FILE", tuning),
            ("the list of algorithms", chooser.names().join(", ")),
            ("the number of algorithms from outside", chooser.outside.len().to_string()),
        ];
        let pair = |(name, value): (&str, String)| {
            (name.into(), if value.is_empty() { "unset".into() } else { value })
        };
        Ok(Self { chooser, agreed: agreed.map(pair).into() })
    }
}
