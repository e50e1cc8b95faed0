//! Reads a configuration file.

use std::{io, path::Path};

use crate::{
    Ignored, excerpt, line_value, read_file,
    values::{Layer, Source, Value, setting_of},
};

/// The most lines of one file that get a warning.
const MAX_COMPLAINTS: usize = 20;

/// What a file gave.
#[derive(Clone, Default)]
pub(crate) struct Conf {
    pub(crate) layer: Layer,
    pub(crate) ignored: Vec<Ignored>,
}

impl Conf {
    /// Reads `path`, which may be missing unless the user `named` it.
    pub(crate) fn read(path: &Path, named: Option<&Value>) -> Self {
        use io::ErrorKind::{NotADirectory, NotFound};
        match text_of(path) {
            Ok(text) => Self::parse(path, &text),
            Err(e) if named.is_none() && matches!(e.kind(), NotFound | NotADirectory) => {
                Self::default()
            }
            Err(error) => {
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
            if let Err(why) = conf.take(name, rest, source.clone())
                && conf.ignored.len() < MAX_COMPLAINTS
            {
                let text = format!("{} in {source} is ignored: {why}", excerpt(name));
                conf.ignored.push(Ignored(text));
            }
        }
        conf
    }

    /// Takes in one line. A reason to ignore it never quotes the value, which may be a secret.
    fn take(&mut self, name: &str, rest: &str, source: Source) -> Result<(), String> {
        if name != name.to_ascii_uppercase() {
            return Err("names are in capitals".into());
        }
        let text = line_value(rest.strip_prefix('=').ok_or("there is no `=` after it")?)?;
        if setting_of(name) == Some("CONF_FILE") {
            return Err("one file cannot name another".into());
        }
        let earlier = self.layer.offer(Value { text: text.into(), name: name.into(), source });
        match earlier.filter(|earlier| earlier.name == name && earlier.text != text) {
            Some(earlier) => Err(format!("{} came first", earlier.source)),
            None => Ok(()),
        }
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
