//! Reads a configuration file.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};

use crate::{
    SettingError, SettingWarning, excerpt,
    layer::{Layer, RawValue, ValueSource, is_strict, setting_of},
    line_value, read_file,
};

/// The most warnings, and the most errors, that one file can produce.
const MAX_MESSAGES: usize = 20;

/// The settings in one file, with the file's warnings and errors.
#[derive(Clone, Default)]
pub(crate) struct ConfigFile {
    pub(crate) layer: Layer,
    pub(crate) ignored: Vec<SettingWarning>,
    pub(crate) errors: Vec<SettingError>,
}

impl ConfigFile {
    /// Reads `path`. A missing file is reported only if the user `named` it in `CONF_FILE`.
    pub(crate) fn read(path: &Path, named: Option<&RawValue>) -> Self {
        use io::ErrorKind::{NotADirectory, NotFound};
        match (read_text(path), named) {
            (Ok(text), _) => Self::parse(path, &text),
            (Err(error), None) if matches!(error.kind(), NotFound | NotADirectory) => {
                Self::default()
            }
            (Err(error), Some(named)) if is_strict(&named.name) => {
                let text = format!(
                    "cannot read {path:?}, named by {}: {error}. Name a file of settings, or \
                     `none`",
                    named.origin()
                );
                Self { errors: vec![SettingError(text)], ..Self::default() }
            }
            (Err(error), _) => {
                let by = named.map(|value| format!(", named by {},", value.origin()));
                let text = format!("{path:?}{} is ignored: {error}", by.unwrap_or_default());
                Self { ignored: vec![SettingWarning(text)], ..Self::default() }
            }
        }
    }

    fn parse(path: &Path, text: &str) -> Self {
        let mut conf = Self::default();
        let path = std::sync::Arc::<Path>::from(path);
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let Some((name, rest)) = split_assignment(line) else { continue };
            let source = ValueSource::File(path.clone(), index + 1);
            let origin = format!("{} in {source}", excerpt(name));
            let why_ignored = match parse_value(name, rest) {
                Ok(text) => conf.add(RawValue { text: text.into(), name: name.into(), source }),
                Err(why) if is_strict(&name.to_ascii_uppercase()) => {
                    let text =
                        format!("cannot read {origin}: {why}. Write NAME=value, or remove it");
                    conf.errors.push(SettingError(text));
                    None
                }
                Err(why) => Some(why.into()),
            };
            conf.ignored.extend(
                why_ignored.map(|why| SettingWarning(format!("{origin} is ignored: {why}"))),
            );
            conf.ignored.truncate(MAX_MESSAGES);
            conf.errors.truncate(MAX_MESSAGES);
        }
        let is_readable_by_others =
            || fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o044 != 0);
        if let Some(key) = conf.layer.secret().filter(|_| is_readable_by_others()) {
            let advice = "Run `chmod 600` on the file";
            conf.ignored
                .push(SettingWarning(format!("other users can read {}. {advice}", key.origin())));
        }
        conf
    }

    /// Adds one line's value. Returns a warning if an earlier line set a different value.
    fn add(&mut self, value: RawValue) -> Option<String> {
        let earlier = self.layer.insert(value.clone())?;
        let differs = earlier.name == value.name && earlier.text != value.text;
        differs.then(|| format!("{} came first", earlier.source))
    }
}

/// Parses the `rest` of a line after its name. An error never quotes the value, which may be a
/// secret.
fn parse_value<'a>(name: &str, rest: &'a str) -> Result<&'a str, &'static str> {
    if name != name.to_ascii_uppercase() {
        return Err("names are in capitals");
    }
    let text = line_value(rest.strip_prefix('=').ok_or("there is no `=` after it")?)?;
    match setting_of(name) {
        Some("CONF_FILE") => Err("one file cannot name another"),
        _ => Ok(text),
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let bytes = read_file(path, 1)?;
    if bytes.contains(&0) {
        return Err(io::Error::other("it is not UTF-8 text"));
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Splits a line into a setting's name and the rest. Returns `None` for comments and for other
/// programs' variables, including NCCL settings that oxccl does not have.
fn split_assignment(line: &str) -> Option<(&str, &str)> {
    let line = line.trim_start_matches('\u{feff}').trim();
    let exported = line.strip_prefix("export").filter(|l| l.starts_with(char::is_whitespace));
    let line = exported.map_or(line, str::trim_start);
    let end = line.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(line.len());
    let (name, rest) = line.split_at(end);
    setting_of(&name.to_ascii_uppercase()).map(|_| (name, rest.trim_start()))
}
