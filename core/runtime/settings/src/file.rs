//! Reads a configuration file.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};

use crate::{
    Ignored, Invalid, excerpt,
    layer::{Layer, Source, Value, is_strict, setting_of},
    line_value, read_file,
};

/// The most lines of one file that get a warning, and the most that get an error.
const MAX_COMPLAINTS: usize = 20;

/// What a file gave.
#[derive(Clone, Default)]
pub(crate) struct Conf {
    pub(crate) layer: Layer,
    pub(crate) ignored: Vec<Ignored>,
    pub(crate) errors: Vec<Invalid>,
}

impl Conf {
    /// Reads `path`, which may be missing unless the user `named` it.
    pub(crate) fn read(path: &Path, named: Option<&Value>) -> Self {
        use io::ErrorKind::{NotADirectory, NotFound};
        match (text_of(path), named) {
            (Ok(text), _) => Self::parse(path, &text),
            (Err(error), None) if matches!(error.kind(), NotFound | NotADirectory) => {
                Self::default()
            }
            (Err(error), Some(named)) if is_strict(&named.name) => {
                let text = format!(
                    "cannot read {path:?}, named by {}: {error}. Name a file of settings, or `none`",
                    named.origin()
                );
                Self { errors: vec![Invalid(text)], ..Self::default() }
            }
            (Err(error), _) => {
                let by = named.map(|value| format!(", named by {},", value.origin()));
                let text = format!("{path:?}{} is ignored: {error}", by.unwrap_or_default());
                Self { ignored: vec![Ignored(text)], ..Self::default() }
            }
        }
    }

    fn parse(path: &Path, text: &str) -> Self {
        let (mut conf, path) = (Self::default(), std::sync::Arc::<Path>::from(path));
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let Some((name, rest)) = assignment(line) else { continue };
            let source = Source::File(path.clone(), index + 1);
            let origin = format!("{} in {source}", excerpt(name));
            let why_ignored = match value_of(name, rest) {
                Ok(text) => conf.take(Value { text: text.into(), name: name.into(), source }),
                Err(why) if is_strict(&name.to_ascii_uppercase()) => {
                    let text =
                        format!("cannot read {origin}: {why}. Write NAME=value, or remove it");
                    conf.errors.push(Invalid(text));
                    None
                }
                Err(why) => Some(why.into()),
            };
            conf.ignored
                .extend(why_ignored.map(|why| Ignored(format!("{origin} is ignored: {why}"))));
            conf.ignored.truncate(MAX_COMPLAINTS);
            conf.errors.truncate(MAX_COMPLAINTS);
        }
        let is_open =
            || fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o044 != 0);
        if let Some(key) = conf.layer.secret().filter(|_| is_open()) {
            let advice = "Run `chmod 600` on the file";
            conf.ignored.push(Ignored(format!("other users can read {}. {advice}", key.origin())));
        }
        conf
    }

    /// Takes in one line's value, or says which earlier line it contradicts.
    fn take(&mut self, value: Value) -> Option<String> {
        let earlier = self.layer.offer(value.clone())?;
        let differs = earlier.name == value.name && earlier.text != value.text;
        differs.then(|| format!("{} came first", earlier.source))
    }
}

/// The value in the `rest` of a line. An error never quotes the value, which may be a secret.
fn value_of<'a>(name: &str, rest: &'a str) -> Result<&'a str, &'static str> {
    if name != name.to_ascii_uppercase() {
        return Err("names are in capitals");
    }
    let text = line_value(rest.strip_prefix('=').ok_or("there is no `=` after it")?)?;
    match setting_of(name) {
        Some("CONF_FILE") => Err("one file cannot name another"),
        _ => Ok(text),
    }
}

fn text_of(path: &Path) -> io::Result<String> {
    let bytes = read_file(path, 1)?;
    if bytes.contains(&0) {
        return Err(io::Error::other("it is not UTF-8 text"));
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// The name that a line starts with, and what follows it. Comments give nothing, and nor do the
/// lines of other software, NCCL's other settings among them.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let line = line.trim_start_matches('\u{feff}').trim();
    let exported = line.strip_prefix("export").filter(|l| l.starts_with(char::is_whitespace));
    let line = exported.map_or(line, str::trim_start);
    let end = line.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(line.len());
    let (name, rest) = line.split_at(end);
    setting_of(&name.to_ascii_uppercase()).map(|_| (name, rest.trim_start()))
}
