//! Starts the algorithms, and turns settings into the rules by which algorithms are chosen.

use std::path::Path;

use oxccl_abi::{AlgorithmBox, PluginBox, PluginKind};
use oxccl_link::Named;
use oxccl_loader::Loaded;
use oxccl_select::{Chooser, NamedTuner, TuningTable};
use oxccl_settings::Settings;

use super::{PluginRegistry, host};
use crate::{Error, ErrorKind, LinkedIn, Result};

impl PluginRegistry {
    /// A chooser among every algorithm, and the names and values of what affects its choices, for
    /// the ranks of a job to compare. Those of `limit_choices` are compared later.
    pub fn start_chooser(
        &mut self,
        settings: &Settings,
    ) -> Result<(Chooser, Vec<(String, String)>)> {
        let mut chooser = self.start_algorithms()?;
        limit_choices(&mut chooser, settings, self.linked_in)?;
        chooser.tuners = self.start_tuners();
        chooser.chunk_bytes = settings.chunk_bytes;
        chooser.reproducible = settings.reproducible;
        let mut tuning = String::new();
        if let Some(path) = &settings.tuning_file {
            chooser.use_tuning_file(read_tuning_file(path).map_err(|why| {
                Error::startup(format!("cannot use the tuning file {}: {why}", path.display()))
            })?);
            let hash = blake3::hash(format!("{:?}", chooser.table).as_bytes());
            tuning = format!("a file whose contents hash to {:.12}", hash.to_hex());
        }
        let tuners = Vec::from_iter(chooser.tuners.iter().map(|tuner| tuner.name.as_str()));
        let agreed = [
            (
                "OXCCL_CHUNK_BYTES",
                settings.chunk_bytes.map(|bytes| bytes.to_string()).unwrap_or_default(),
            ),
            ("OXCCL_REPRODUCIBLE", u8::from(settings.reproducible).to_string()),
            ("OXCCL_TUNING_FILE", tuning),
            ("the list of algorithms", chooser.names().join(", ")),
            ("the number of algorithms from outside", chooser.third_party.len().to_string()),
            ("the list of tuners", tuners.join(", ")),
        ];
        let pair = |(name, value): (&str, String)| {
            (name.into(), if value.is_empty() { "unset".into() } else { value })
        };
        Ok((chooser, agreed.map(pair).into()))
    }

    /// The tuners in order of name, which does not depend on where each plugin was found.
    fn start_tuners(&mut self) -> Vec<NamedTuner> {
        let kind = (PluginKind::TUNER, PluginBox::tuner);
        let (mut tuners, _) = self.start(kind, None, |_| true, usize::MAX);
        tuners.sort_by(|a, b| a.name.cmp(&b.name));
        tuners.into_iter().map(|Named { name, inner }| NamedTuner { name, tuner: inner }).collect()
    }

    /// Neither the order of the algorithms, nor which are third-party, depends on where each plugin
    /// was found.
    fn start_algorithms(&mut self) -> Result<Chooser> {
        let kind = (PluginKind::ALGORITHM, PluginBox::algorithms);
        let (mut sets, mut reasons) = self.start(kind, None, |_| true, usize::MAX);
        sets.sort_by(|a, b| a.name.cmp(&b.name));
        let mut algorithms = Vec::new();
        let mut outside = Vec::new();
        for Named { name: plugin, inner: component } in sets {
            let own = self.own_algorithms(&plugin);
            for algorithm in component {
                if !own.iter().any(|own| own.name() == algorithm.name()) {
                    outside.push(algorithms.len());
                }
                algorithms.push(algorithm);
            }
        }
        if algorithms.is_empty() {
            reasons.push("check OXCCL_PLUGIN_PATH and OXCCL_BUILTIN_DISABLE".into());
            let text = format!("no plugin has algorithms: {}", reasons.join("; "));
            return Err(Error::new(ErrorKind::Plugin, text));
        }
        let mut chooser = Chooser::new(algorithms);
        chooser.third_party = outside;
        Ok(chooser)
    }

    /// The algorithms of `plugin` that oxccl's tests prove: those of its linked-in copy, if it has
    /// one and is no older than that.
    fn own_algorithms(&self, plugin: &str) -> Vec<AlgorithmBox> {
        let revision = self.find(PluginKind::ALGORITHM, plugin).map_or(0, |found| found.revision());
        let mut copies = self.linked_in.plugins.iter().flat_map(|entry| Loaded::linked(entry));
        let copy = copies.find(|copy| copy.name() == plugin && copy.plugin.revision() <= revision);
        let started = copy.map(|copy| copy.plugin.algorithms(host(plugin, &self.values, None)));
        started.and_then(|started| started.into_result().ok()).map_or(Vec::new(), Vec::from)
    }
}

/// The names of the settings that [`limit_choices`] applies.
pub(crate) const CHOICE_LIMITS: [&str; 2] =
    ["OXCCL_ALGO or NCCL_ALGO", "OXCCL_PROTO or NCCL_PROTO"];

/// Applies the settings in [`CHOICE_LIMITS`], and returns their canonical values.
pub(crate) fn limit_choices(
    chooser: &mut Chooser,
    settings: &Settings,
    linked_in: &LinkedIn,
) -> Result<[String; 2]> {
    let refuse = |name: &'static str| {
        move |why: String| Error::startup(format!("in OXCCL_{name} or NCCL_{name}, {why}"))
    };
    let [algo, proto] = [&settings.algo, &settings.proto].map(|text| text.as_deref().unwrap_or(""));
    let algo = chooser.limit_algorithms(algo, linked_in.aliases).map_err(refuse("ALGO"))?;
    let proto = chooser.limit_protocols(proto).map_err(refuse("PROTO"))?;
    Ok([algo, proto].map(|value| if value.is_empty() { "unset".into() } else { value }))
}

fn read_tuning_file(path: &Path) -> std::result::Result<TuningTable, Box<dyn std::error::Error>> {
    Ok(TuningTable::from_file(&oxccl_settings::read_file(path, 1)?)?)
}
