//! What the user set, and where.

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
    Ignored, Invalid, Settings, excerpt,
    file::Conf,
    layer::{Layer, Source, Value, is_strict, setting_of},
    table::{Row, TABLE},
};

/// The most unknown names that get a warning.
const MAX_UNKNOWN: usize = 20;

/// What the user set, by name without a prefix. Plugins may have settings of their own.
#[derive(Clone, Default)]
pub struct Values {
    code: Layer,
    environment: Layer,
    files: Vec<Conf>,
    /// The usual files of the user and of the system.
    usual: [Option<PathBuf>; 2],
    /// The names that were looked up as text, here or in a clone.
    asked: Arc<Mutex<BTreeSet<String>>>,
}

/// Shows no values, since the job's secret is among them.
impl fmt::Debug for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Values").finish_non_exhaustive()
    }
}

/// A setting as it stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SettingReport {
    /// Its name, without a prefix.
    pub name: String,
    /// Its value, unless the default holds. The job's key reads `(hidden)`.
    pub value: Option<String>,
    /// Its default.
    pub default: String,
    /// `default`, or the name and place that gave the value.
    pub source: String,
    /// What it means.
    pub help: String,
}

impl Values {
    /// The values in this process's environment and in the configuration files.
    pub fn from_env() -> Self {
        Self::from_variables(env::vars_os()).with_files(env::home_dir(), "/etc/nccl.conf".into())
    }

    /// The values among some environment variables. No file is read.
    pub fn from_variables(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let mut values = Self::default();
        for (name, text) in variables {
            let name = name.to_string_lossy().into();
            values.environment.offer(Value { text, name, source: Source::Environment });
        }
        values
    }

    pub(crate) fn with_files(mut self, home: Option<PathBuf>, system: PathBuf) -> Self {
        self.usual = [home.map(|home| home.join(".nccl.conf")), Some(system)];
        self.read_files();
        self
    }

    fn read_files(&mut self) {
        let [user, system] = self.usual.each_ref().map(Option::as_deref);
        let usual = |path: &Path| Conf::read(path, None);
        let files = match self.given("CONF_FILE") {
            Some(named) if named.text == "none" => [None, None],
            Some(named) => [Some(Conf::read(named.text.as_ref(), Some(named))), system.map(usual)],
            None => [user.map(usual), system.map(usual)],
        };
        self.files = files.into_iter().flatten().collect();
    }

    /// Sets a value, whose name may have a prefix. An empty one restores the default.
    pub fn set(&mut self, name: &str, text: OsString) {
        let name = setting_of(name).unwrap_or(name);
        let value = Value { text, name: format!("OXCCL_{name}"), source: Source::Code };
        self.code.0.insert(name.into(), value);
        if name == "CONF_FILE" {
            self.read_files();
        }
    }

    fn layers(&self) -> impl Iterator<Item = &Layer> {
        [&self.code, &self.environment].into_iter().chain(self.files.iter().map(|file| &file.layer))
    }

    /// The values of a setting in the sources that have one, good or bad, first source first.
    fn candidates(&self, name: &str) -> impl Iterator<Item = &Value> {
        self.layers().filter_map(move |layer| layer.0.get(name))
    }

    /// The first value that is not bad, unless that is blank.
    fn given(&self, name: &str) -> Option<&Value> {
        let first = self.candidates(name).find(|value| value.unmet_need().is_none());
        first.filter(|value| !value.is_blank())
    }

    /// The text of the value that holds, unless the default does.
    pub(crate) fn in_force(&self, name: &str) -> Option<&OsStr> {
        Some(&self.given(name)?.text)
    }

    /// A setting's bad values, each with what the setting needs.
    fn bad(&self, name: &str) -> impl Iterator<Item = (&Value, &'static str)> {
        self.candidates(name).filter_map(|value| Some((value, value.unmet_need()?)))
    }

    fn asked(&self) -> MutexGuard<'_, BTreeSet<String>> {
        lock(&self.asked)
    }

    /// A value as text, without space around it, unless the default holds. A switch reads 0 or 1,
    /// and a time is in seconds. Asking for a name makes it a known one.
    pub fn text(&self, name: &str) -> Option<String> {
        self.asked().insert(name.into());
        let text = self.in_force(name)?;
        let canonical = Row::named(name).and_then(|row| (row.canonical)(text));
        Some(canonical.unwrap_or_else(|| text.to_string_lossy().trim().into()))
    }

    /// The names in the table, and then those that plugins asked for.
    fn known(&self) -> Vec<String> {
        let asked = self.asked();
        let others = asked.iter().filter(|name| Row::named(name).is_none()).cloned();
        TABLE.iter().map(|row| row.name.into()).chain(others).collect()
    }

    pub(crate) fn ignored(&self) -> Vec<Ignored> {
        let bad = TABLE.iter().flat_map(|row| self.bad(row.name));
        let bad = bad.filter(|(value, _)| !is_strict(&value.name)).map(|(value, wanted)| {
            Ignored(format!("{} is ignored: it must be {wanted}", value.quoted()))
        });
        self.files.iter().flat_map(|file| file.ignored.iter().cloned()).chain(bad).collect()
    }

    /// The mistakes that stop start-up. A bad value counts even where an earlier source overrides
    /// it, since the user may not know of that source: front ends set some values in code.
    pub fn errors(&self) -> Vec<Invalid> {
        let bad = TABLE.iter().flat_map(|row| self.bad(row.name));
        let bad = bad.filter(|(value, _)| is_strict(&value.name)).map(|(value, wanted)| {
            Invalid(format!("{} is invalid: it must be {wanted}", value.quoted()))
        });
        self.files.iter().flat_map(|file| file.errors.iter().cloned()).chain(bad).collect()
    }

    /// The `OXCCL_` names that are not in the table and that no plugin has asked for. Until
    /// `plugins_have_started`, only those that look like a slip for a known one count.
    pub fn unknown(&self, plugins_have_started: bool) -> Vec<Ignored> {
        let known = self.known();
        let names: BTreeSet<&String> = self.layers().flat_map(|layer| layer.0.keys()).collect();
        let unknown = names.into_iter().filter(|n| !known.contains(n) && !n.starts_with("TEST_"));
        let given = unknown.filter_map(|name| Some((name, self.given(name)?))).take(MAX_UNKNOWN);
        let complain = |(name, value): (&String, &Value)| {
            let advice = match nearest(name, &known) {
                Some(meant) => format!("Did you mean OXCCL_{meant}?"),
                None if plugins_have_started => "`oxccl info` lists the settings".into(),
                None => return None,
            };
            let why = "neither oxccl nor a running plugin has such a setting";
            Some(Ignored(format!("{} is ignored: {why}. {advice}", value.origin())))
        };
        given.filter_map(complain).collect()
    }

    /// Every setting in the table, and those that plugins have asked for.
    pub fn report(&self) -> Vec<SettingReport> {
        let report = |name: String| {
            let row = Row::named(&name);
            let value = self.given(&name);
            let mut source = value.map_or("default".into(), Value::origin);
            for (bad, _) in self.bad(&name) {
                let fate = if is_strict(&bad.name) { "invalid" } else { "ignored" };
                source += &format!(" ({} is {fate})", bad.origin());
            }
            SettingReport {
                value: value.map(Value::shown),
                default: row.map_or("none", Row::default).into(),
                source,
                help: row.map_or("A plugin's own setting", |row| row.help).into(),
                name,
            }
        };
        self.known().into_iter().map(report).collect()
    }

    /// A sentence for each known setting that has a value, worded as in NCCL's log.
    pub fn announcements(&self) -> Vec<String> {
        let announce = |name: &String| {
            let value = self.given(name)?;
            Some(format!("{} set by {} to {}", value.name, value.source, excerpt(&value.shown())))
        };
        self.known().iter().filter_map(announce).collect()
    }
}

impl Settings {
    /// What `values` mean, and the warnings about them. A bad value is skipped here, so
    /// whatever acts on the settings must first look at [`Values::errors`].
    pub fn read(values: &Values) -> (Self, Vec<Ignored>) {
        (Self::parse(|name| values.in_force(name)), values.ignored())
    }
}

/// The known name that `name` is most likely a slip for, if it is near any.
fn nearest<'a>(name: &str, known: &'a [String]) -> Option<&'a String> {
    let name = excerpt(name).to_ascii_uppercase();
    let words = |name: &str| name.split('_').map(String::from).collect::<BTreeSet<_>>();
    let slips = |candidate: &'a String| {
        let edits = strsim::osa_distance(&name, candidate);
        let is_near = edits <= candidate.len() / 3
            || strsim::jaro_winkler(&name, candidate) > 0.88
            || words(&name) == words(candidate);
        is_near.then_some((edits, candidate))
    };
    known.iter().filter_map(slips).min().map(|(_, candidate)| candidate)
}
