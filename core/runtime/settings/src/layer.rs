//! The values from one source: code, the environment or a file.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::OsString,
    fmt,
    path::Path,
    sync::Arc,
};

use crate::{
    excerpt,
    table::{Prefix, SettingSpec},
};

const SECRET: &str = "JOB_KEY";

#[derive(Clone)]
pub(crate) enum ValueSource {
    Code,
    Environment,
    /// A file and a line number.
    File(Arc<Path>, usize),
}

impl fmt::Display for ValueSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code => f.write_str("code"),
            Self::Environment => f.write_str("environment"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct RawValue {
    pub(crate) text: OsString,
    /// The variable's name as the user wrote it, with its prefix.
    pub(crate) name: String,
    pub(crate) source: ValueSource,
}

impl RawValue {
    fn place(&self) -> String {
        let article = if matches!(self.source, ValueSource::Environment) { "the " } else { "" };
        format!("in {article}{}", self.source)
    }

    pub(crate) fn origin(&self) -> String {
        format!("{} {}", excerpt(&self.name), self.place())
    }

    pub(crate) fn display_text(&self) -> String {
        let is_secret = setting_of(&self.name) == Some(SECRET);
        if is_secret { "(hidden)".into() } else { self.text.to_string_lossy().into() }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.text.as_encoded_bytes().trim_ascii().is_empty()
    }

    /// If the value is invalid, describes a valid one. Plugins validate their own settings.
    pub(crate) fn expected_if_invalid(&self) -> Option<&'static str> {
        let row = SettingSpec::named(setting_of(&self.name)?)?;
        (!self.is_blank() && !(row.accepts)(&self.text)).then_some(row.expected)
    }

    /// Formats the name, the value and the source for a message.
    pub(crate) fn quoted(&self) -> String {
        let how = if matches!(self.source, ValueSource::Code) { " (Config::set)" } else { "" };
        format!("{}={:?} {}{how}", self.name, excerpt(&self.display_text()), self.place())
    }
}

/// Whether an invalid value of `variable` is an error. Under an `NCCL_` name it is only a warning,
/// as in NCCL.
pub(crate) fn is_strict(variable: &str) -> bool {
    variable.starts_with("OXCCL_")
}

/// Strips the prefix from `variable`, or returns `None` if the variable is not ours. Every `OXCCL_`
/// name is accepted, since a plugin may define it. So is every `NCCL_IB_` name, so that those that
/// are not honoured get a warning.
pub(crate) fn setting_of(variable: &str) -> Option<&str> {
    let is_shared = |name: &&str| {
        name.starts_with("IB_")
            || SettingSpec::named(name).is_some_and(|row| row.prefix == Prefix::Nccl)
    };
    variable.strip_prefix("OXCCL_").or_else(|| variable.strip_prefix("NCCL_").filter(is_shared))
}

/// The values of one source, by name without a prefix.
#[derive(Clone, Default)]
pub(crate) struct Layer(pub(crate) BTreeMap<String, RawValue>);

impl Layer {
    /// The job key, if this source sets it.
    pub(crate) fn secret(&self) -> Option<&RawValue> {
        self.0.get(SECRET).filter(|value| !value.is_blank())
    }

    /// Adds a value. If an existing value has priority, keeps that value and returns it.
    pub(crate) fn insert(&mut self, value: RawValue) -> Option<&RawValue> {
        let has_oxccl_prefix = |value: &RawValue| is_strict(&value.name);
        match self.0.entry(setting_of(&value.name)?.into()) {
            Entry::Occupied(existing)
                if has_oxccl_prefix(existing.get()) || !has_oxccl_prefix(&value) =>
            {
                Some(existing.into_mut())
            }
            entry => {
                entry.insert_entry(value);
                None
            }
        }
    }
}
