//! HP2P's configuration file: lines of `key = value`.

use std::path::Path;

use oxccl_settings::line_value;

use crate::{Error, Hp2pOptions, KEYS};

impl Hp2pOptions {
    /// Reads the options from a configuration file, and returns a warning for each unknown key.
    pub fn read(&mut self, path: &Path) -> Result<Vec<String>, Error> {
        let bytes = crate::read(path, 1)?;
        self.take(&encoding_rs::UTF_8.decode(&bytes).0, &format!("{path:?}"))
    }

    fn take(&mut self, text: &str, file: &str) -> Result<Vec<String>, Error> {
        let mut warnings = Vec::new();
        for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
            let placed = |text| format!("{file}, line {number}: {text}");
            warnings
                .extend(self.take_line(line).map_err(placed).map_err(Error::Options)?.map(placed));
        }
        Ok(warnings)
    }

    fn take_line(&mut self, line: &str) -> Result<Option<String>, String> {
        // Concatenated files contain byte order marks, and old editors end a file with Ctrl-Z.
        let line =
            line.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\x1a'));
        if line.is_empty() || line.starts_with('#') {
            return Ok(None);
        }
        let Some((name, rest)) = line.split_once('=') else {
            return Err(format!("expected `key = value`, and found {}", excerpt(line)));
        };
        let name = name.trim().to_ascii_lowercase().replace('-', "_");
        let Some(key) = KEYS.iter().find(|key| key.name.replace('-', "_") == name) else {
            let near =
                KEYS.iter().find(|key| name.len() < 64 && strsim::levenshtein(key.name, &name) < 3);
            let hint = near.map(|key| format!("; did you mean {}?", key.name)).unwrap_or_default();
            return Ok(Some(format!("the unknown key {} is ignored{hint}", excerpt(&name))));
        };
        let refuse = |text, why: &str| format!("{name} cannot be {}: {why}", excerpt(text));
        let value = line_value(rest).map_err(|why| refuse(rest.trim(), why))?;
        (key.set)(self, value).map_err(|why| refuse(value, &why))?;
        Ok(None)
    }
}

fn excerpt(text: &str) -> String {
    format!("{:?}", format!("{text:.60}"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::pairing::Pairing;

    const CLEAN: &str = "# A test\nnb_shuffle = 12\nmsg_size = 4096\nbuild = 2\noutname = été#1\n";

    fn read(bytes: impl AsRef<[u8]>) -> Result<(Hp2pOptions, Vec<String>), String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut options = Hp2pOptions::default();
        fs::write(&file, bytes).unwrap();
        let warnings = options.read(file.path()).map_err(|error| error.to_string())?;
        Ok((options, warnings))
    }

    #[test]
    fn files_as_people_save_them_read_as_the_clean_one_does() {
        let clean = read(CLEAN).unwrap();
        let settings = &clean.0.settings;
        assert_eq!((settings.rounds, settings.message_bytes), (12, 4096));
        assert_eq!(
            (settings.pairing, clean.0.output.to_str()),
            (Pairing::Bisection, Some("été#1"))
        );
        let wide = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved = [
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "\r"),
            CLEAN.replace('\n', " \t# why\n\n  "),
            CLEAN.replace(" = ", "="),
            CLEAN.replace(' ', "\u{a0}"),
            CLEAN.replace("= ", "= \"").replace('\n', "\" # why\n"),
            CLEAN.replace("msg_size = 4096", "MSG_SIZE\t=\t4K").replace("= 2", "= Bisection"),
            format!("\u{feff}nb_shuffle = 1\n\u{feff}{}", CLEAN.trim_end()),
        ];
        for bytes in saved.map(String::into_bytes).into_iter().chain([wide]) {
            assert_eq!(read(&bytes), Ok(clean.clone()), "{}", String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn a_bad_line_is_named_with_its_value() {
        let cases: [(&[u8], &str); 7] = [
            (b"\r\nnb_msg = ten", "line 2: nb_msg cannot be \"ten\": expected a whole number"),
            (b"nb_shuffle = 1,000", "nb_shuffle cannot be \"1,000\""),
            (b"max_time =", "max_time cannot be \"\""),
            (b"align = 24", "expected a power of two"),
            (b"outname = 'a", "its quote is never closed"),
            (b"outname = \xe9t\xe9", "its value is not UTF-8"),
            (b"nb_msg: 3", "line 1: expected `key = value`, and found \"nb_msg: 3\""),
        ];
        for (bytes, expected) in cases {
            let error = read(bytes).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        assert!(read(vec![b'#'; 2 << 20]).unwrap_err().ends_with("it is larger than 1 MiB"));
    }

    #[test]
    fn an_unknown_key_gets_a_warning() {
        let (options, warnings) = read("nb_shufle = 3").unwrap();
        assert_eq!(options, Hp2pOptions::default());
        assert!(warnings[0].ends_with("\"nb_shufle\" is ignored; did you mean nb_shuffle?"));
    }
}
