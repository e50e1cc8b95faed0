//! The values that one source gives: code, the environment or a file.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::OsString,
    fmt,
    path::Path,
    sync::Arc,
};

use crate::{
    excerpt,
    table::{Prefix, Row},
};

const SECRET: &str = "JOB_KEY";

#[derive(Clone)]
pub(crate) enum Source {
    Code,
    Environment,
    /// A file, and a line of it.
    File(Arc<Path>, usize),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code => f.write_str("code"),
            Self::Environment => f.write_str("environment"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Value {
    pub(crate) text: OsString,
    /// How the user spelled its name.
    pub(crate) name: String,
    pub(crate) source: Source,
}

impl Value {
    fn place(&self) -> String {
        let article = if matches!(self.source, Source::Environment) { "the " } else { "" };
        format!("in {article}{}", self.source)
    }

    pub(crate) fn origin(&self) -> String {
        format!("{} {}", excerpt(&self.name), self.place())
    }

    pub(crate) fn shown(&self) -> String {
        let is_secret = setting_of(&self.name) == Some(SECRET);
        if is_secret { "(hidden)".into() } else { self.text.to_string_lossy().into() }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.text.as_encoded_bytes().trim_ascii().is_empty()
    }

    /// What its setting needs, if this value is not that. A plugin judges its own settings.
    pub(crate) fn unmet_need(&self) -> Option<&'static str> {
        let row = Row::named(setting_of(&self.name)?)?;
        (!self.is_blank() && !(row.accepts)(&self.text)).then_some(row.wanted)
    }

    /// Its name, its text and its place.
    pub(crate) fn quoted(&self) -> String {
        let how = if matches!(self.source, Source::Code) { " (Config::set)" } else { "" };
        format!("{}={:?} {}{how}", self.name, excerpt(&self.shown()), self.place())
    }
}

/// Whether a mistake in a variable is an error. Under an `NCCL_` name it gets a warning, as in NCCL.
pub(crate) fn is_strict(variable: &str) -> bool {
    variable.starts_with("OXCCL_")
}

/// The setting that a variable gives, if any. Any name may be a plugin's.
pub(crate) fn setting_of(variable: &str) -> Option<&str> {
    let is_shared = |name: &&str| Row::named(name).is_some_and(|row| row.prefix == Prefix::Nccl);
    variable.strip_prefix("OXCCL_").or_else(|| variable.strip_prefix("NCCL_").filter(is_shared))
}

/// The values of one source, by name without a prefix.
#[derive(Clone, Default)]
pub(crate) struct Layer(pub(crate) BTreeMap<String, Value>);

impl Layer {
    /// The job's key, if this source has one.
    pub(crate) fn secret(&self) -> Option<&Value> {
        self.0.get(SECRET).filter(|value| !value.is_blank())
    }

    /// Takes a value, unless it loses to one that is here, which is then returned.
    pub(crate) fn offer(&mut self, value: Value) -> Option<&Value> {
        let is_own = |value: &Value| is_strict(&value.name);
        match self.0.entry(setting_of(&value.name)?.into()) {
            Entry::Occupied(held) if is_own(held.get()) || !is_own(&value) => Some(held.into_mut()),
            entry => {
                entry.insert_entry(value);
                None
            }
        }
    }
}
