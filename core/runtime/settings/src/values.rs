//! The raw values that the user set, and their sources.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use oxccl_os::lock;
use serde::Serialize;

use crate::{
    SettingError, SettingWarning, Settings, excerpt,
    file::ConfigFile,
    layer::{Layer, RawValue, ValueSource, is_strict, setting_of},
    table::{SettingSpec, TABLE},
};

/// The most unknown names that get a warning.
const MAX_UNKNOWN: usize = 20;

/// The raw values that the user set, by name without a prefix. Includes plugins' own settings.
#[derive(Clone, Default)]
pub struct Values {
    code: Layer,
    environment: Layer,
    /// Whether `environment` is a copy of this process's.
    is_from_env: bool,
    files: Vec<ConfigFile>,
    /// The user's and the system's default settings files.
    default_files: [Option<PathBuf>; 2],
    /// The names that [`Self::text`] has looked up, in this value or in a clone.
    requested: Arc<Mutex<BTreeSet<String>>>,
}

/// Prints no values, because the job key is among them.
impl fmt::Debug for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Values").finish_non_exhaustive()
    }
}

/// The current state of one setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SettingReport {
    /// The name, without a prefix.
    pub name: String,
    /// The value, or `None` if the default applies. The job key is shown as `(hidden)`.
    pub value: Option<String>,
    /// The default.
    pub default: String,
    /// `default`, or the variable and source that set the value.
    pub source: String,
    /// The description from the manual.
    pub help: String,
}

impl Values {
    /// Reads this process's environment and the configuration files.
    pub fn from_env() -> Self {
        let values = Self { is_from_env: true, ..Self::from_variables(env::vars_os()) };
        values.with_files(env::home_dir(), "/etc/nccl.conf".into())
    }

    /// Reads only the given environment variables, and no file.
    pub fn from_variables(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let mut values = Self::default();
        for (name, text) in variables {
            let name = name.to_string_lossy().into();
            values.environment.insert(RawValue { text, name, source: ValueSource::Environment });
        }
        values
    }

    pub(crate) fn with_files(mut self, home: Option<PathBuf>, system: PathBuf) -> Self {
        self.default_files = [home.map(|home| home.join(".nccl.conf")), Some(system)];
        self.read_files();
        self
    }

    fn read_files(&mut self) {
        let [user, system] = self.default_files.each_ref().map(Option::as_deref);
        let default_files = |path: &Path| ConfigFile::read(path, None);
        let files = match self.effective("CONF_FILE") {
            Some(named) if named.text == "none" => [None, None],
            Some(named) => [
                Some(ConfigFile::read(named.text.as_ref(), Some(named))),
                system.map(default_files),
            ],
            None => [user.map(default_files), system.map(default_files)],
        };
        self.files = files.into_iter().flatten().collect();
    }

    /// Sets a value. The name may have a prefix. An empty value restores the default.
    pub fn set(&mut self, name: &str, text: OsString) {
        let name = setting_of(name).unwrap_or(name);
        let value = RawValue { text, name: format!("OXCCL_{name}"), source: ValueSource::Code };
        self.code.0.insert(name.into(), value);
        if name == "CONF_FILE" {
            self.read_files();
        }
    }

    /// Reads these settings from the environment again, since a plugin may have set them there.
    /// Values from [`Self::from_variables`] stay as they are.
    pub fn reread_from_env(&mut self, names: &[&str]) {
        for name in names.iter().filter(|_| self.is_from_env).map(|name| format!("NCCL_{name}")) {
            let Some(text) = env::var_os(&name) else { continue };
            let setting = setting_of(&name).unwrap_or_default();
            if self.environment.0.get(setting).is_none_or(|value| value.name == name) {
                let setting = setting.into();
                let value = RawValue { text, name, source: ValueSource::Environment };
                self.environment.0.insert(setting, value);
            }
        }
    }

    fn layers(&self) -> impl Iterator<Item = &Layer> {
        [&self.code, &self.environment].into_iter().chain(self.files.iter().map(|file| &file.layer))
    }

    /// Every value of a setting, valid or not, highest priority first.
    fn candidates(&self, name: &str) -> impl Iterator<Item = &RawValue> {
        self.layers().filter_map(move |layer| layer.0.get(name))
    }

    /// The valid value with the highest priority. A blank value selects the default.
    fn effective(&self, name: &str) -> Option<&RawValue> {
        let first = self.candidates(name).find(|value| value.expected_if_invalid().is_none());
        first.filter(|value| !value.is_blank())
    }

    /// The text of the effective value, or `None` if the default applies.
    pub(crate) fn effective_text(&self, name: &str) -> Option<&OsStr> {
        Some(&self.effective(name)?.text)
    }

    /// A setting's invalid values, each with a description of a valid value.
    fn invalid(&self, name: &str) -> impl Iterator<Item = (&RawValue, &'static str)> {
        self.candidates(name).filter_map(|value| Some((value, value.expected_if_invalid()?)))
    }

    /// Whether any source gives the setting an invalid value.
    pub fn has_invalid(&self, name: &str) -> bool {
        self.invalid(name).next().is_some()
    }

    fn requested(&self) -> MutexGuard<'_, BTreeSet<String>> {
        lock(&self.requested)
    }

    /// Returns a value as trimmed text, or `None` if the default applies. A switch reads 0 or 1,
    /// and a time is in seconds. Once a name has been looked up, [`Self::unknown`] no longer
    /// reports it.
    pub fn text(&self, name: &str) -> Option<String> {
        self.requested().insert(name.into());
        let text = self.effective_text(name)?;
        let canonical = SettingSpec::named(name).and_then(|row| (row.canonical)(text));
        Some(canonical.unwrap_or_else(|| text.to_string_lossy().trim().into()))
    }

    /// The names in the table, followed by the names that plugins looked up.
    fn known(&self) -> Vec<String> {
        let requested = self.requested();
        let others = requested.iter().filter(|name| SettingSpec::named(name).is_none()).cloned();
        TABLE.iter().map(|row| row.name.into()).chain(others).collect()
    }

    pub(crate) fn ignored(&self) -> Vec<SettingWarning> {
        let invalid = TABLE.iter().flat_map(|row| self.invalid(row.name));
        let invalid =
            invalid.filter(|(value, _)| !is_strict(&value.name)).map(|(value, expected)| {
                SettingWarning(format!("{} is ignored: it must be {expected}", value.quoted()))
            });
        self.files.iter().flat_map(|file| file.ignored.iter().cloned()).chain(invalid).collect()
    }

    /// The errors that stop start-up. An invalid value counts even if a source with higher priority
    /// overrides it, because front ends set some values in code without the user knowing.
    pub fn errors(&self) -> Vec<SettingError> {
        let invalid = TABLE.iter().flat_map(|row| self.invalid(row.name));
        let invalid =
            invalid.filter(|(value, _)| is_strict(&value.name)).map(|(value, expected)| {
                SettingError(format!("{} is invalid: it must be {expected}", value.quoted()))
            });
        self.files.iter().flat_map(|file| file.errors.iter().cloned()).chain(invalid).collect()
    }

    /// Warns of `OXCCL_` names that are not in the table and that no plugin has looked up. Until
    /// `plugins_have_started`, only likely typos of a known name are reported.
    pub fn unknown(&self, plugins_have_started: bool) -> Vec<SettingWarning> {
        let known = self.known();
        let effective = self.unknown_values(&known).filter(|(_, value)| is_strict(&value.name));
        let warn_about = |(name, value): (&String, &RawValue)| {
            let advice = match nearest(name, &known) {
                Some(suggestion) => format!("Did you mean OXCCL_{suggestion}?"),
                None if plugins_have_started => "`oxccl info` lists the settings".into(),
                None => return None,
            };
            let why = "neither oxccl nor a running plugin has such a setting";
            Some(SettingWarning(format!("{} is ignored: {why}. {advice}", value.origin())))
        };
        effective.take(MAX_UNKNOWN).filter_map(warn_about).collect()
    }

    /// The `NCCL_IB_` variables that are set and that nothing honours, separated by commas.
    pub fn unsupported_for_rdma(&self) -> Option<String> {
        let known = self.known();
        let unsupported = self.unknown_values(&known).filter(|(_, value)| !is_strict(&value.name));
        let names = Vec::from_iter(unsupported.map(|(_, value)| excerpt(&value.name)));
        (!names.is_empty()).then(|| names.join(", "))
    }

    /// The effective value of each name that is not `known`, in order of name.
    fn unknown_values(&self, known: &[String]) -> impl Iterator<Item = (&String, &RawValue)> {
        let names: BTreeSet<&String> = self.layers().flat_map(|layer| layer.0.keys()).collect();
        let unknown = names.into_iter().filter(|n| !known.contains(n) && !n.starts_with("TEST_"));
        unknown.filter_map(|name| Some((name, self.effective(name)?)))
    }

    /// Reports every setting in the table, and the settings that plugins have looked up.
    pub fn report(&self) -> Vec<SettingReport> {
        let report = |name: String| {
            let row = SettingSpec::named(&name);
            let value = self.effective(&name);
            let mut source = value.map_or("default".into(), RawValue::origin);
            for (invalid, _) in self.invalid(&name) {
                let outcome = if is_strict(&invalid.name) { "invalid" } else { "ignored" };
                source += &format!(" ({} is {outcome})", invalid.origin());
            }
            SettingReport {
                value: value.map(RawValue::display_text),
                default: row.map_or("none", SettingSpec::default).into(),
                source,
                help: row.map_or("A plugin's own setting", |row| row.help).into(),
                name,
            }
        };
        self.known().into_iter().map(report).collect()
    }

    /// One log line for each known setting that has a value, worded as in NCCL's log.
    pub fn log_lines(&self) -> Vec<String> {
        let log_line = |name: &String| {
            let value = self.effective(name)?;
            Some(format!(
                "{} set by {} to {}",
                value.name,
                value.source,
                excerpt(&value.display_text())
            ))
        };
        self.known().iter().filter_map(log_line).collect()
    }
}

impl Settings {
    /// Parses `values`, and returns the settings with any warnings. Invalid values are skipped
    /// here, so the caller must check [`Values::errors`] before it uses the settings.
    pub fn read(values: &Values) -> (Self, Vec<SettingWarning>) {
        (Self::parse(|name| values.effective_text(name)), values.ignored())
    }
}

/// The known name of which `name` is most likely a typo, if any is similar.
fn nearest<'a>(name: &str, known: &'a [String]) -> Option<&'a String> {
    let name = excerpt(name).to_ascii_uppercase();
    let words = |name: &str| name.split('_').map(String::from).collect::<BTreeSet<_>>();
    let typos = |candidate: &'a String| {
        let edits = strsim::osa_distance(&name, candidate);
        let is_near = edits <= candidate.len() / 3
            || strsim::jaro_winkler(&name, candidate) > 0.88
            || words(&name) == words(candidate);
        is_near.then_some((edits, candidate))
    };
    known.iter().filter_map(typos).min().map(|(_, candidate)| candidate)
}
