//! Helpers for reading files that users write.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

/// Opens a regular file, and refuses it if it is larger than `mebibytes`.
pub fn open_file(path: &Path, mebibytes: u64) -> io::Result<File> {
    let found = fs::metadata(path)?;
    // Reading a pipe could block for ever, and a second rank would find it empty.
    if !found.is_file() && path != Path::new("/dev/null") {
        return Err(io::Error::other("it is not a regular file"));
    }
    check_length(found.len(), mebibytes)?;
    File::open(path)
}

/// Reads a whole file, and refuses it if it is larger than `mebibytes`.
pub fn read_file(path: &Path, mebibytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // A file in /proc or /sys can be longer than its reported size.
    open_file(path, mebibytes)?.take((mebibytes << 20) + 1).read_to_end(&mut bytes)?;
    check_length(bytes.len() as u64, mebibytes)?;
    Ok(bytes)
}

fn check_length(bytes: u64, mebibytes: u64) -> io::Result<()> {
    if bytes > mebibytes << 20 {
        return Err(io::Error::other(format!("it is larger than {mebibytes} MiB")));
    }
    Ok(())
}

/// Returns the value in the `text` after a line's `=`, without quotes or a trailing comment.
pub fn line_value(text: &str) -> Result<&str, &'static str> {
    let start = text.trim_start();
    let value = if let Some(quote) = start.chars().next().filter(|c| matches!(c, '"' | '\'')) {
        let (inside, after) = start[1..].split_once(quote).ok_or("its quote is never closed")?;
        let is_at_end = after.trim_start().chars().next().is_none_or(|c| c == '#');
        is_at_end.then_some(inside).ok_or("there is text after its closing quote")?
    } else {
        let mut hashes = text.match_indices('#').map(|(at, _)| at);
        let comment = hashes.find(|&at| text[..at].ends_with(char::is_whitespace));
        text[..comment.unwrap_or(text.len())].trim()
    };
    if value.contains(char::REPLACEMENT_CHARACTER) {
        Err("its value is not UTF-8")
    } else {
        Ok(value)
    }
}
