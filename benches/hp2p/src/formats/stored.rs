//! Reads an HTML or JSON report, using memory in proportion to its number of ranks.

use std::io::{self, BufRead, BufReader, Read, Seek};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;

use super::size_scan::{PAIRS_MISMATCH, ScanError, SizeScan};
use super::{check_memory_for, html};
use crate::report::{FORMAT, Hp2pReport, VERSION};

const NOT_A_REPORT: &str =
    "it is not a whole report in oxccl's HTML or JSON, or in HP2P's binary layout";

/// Upper bounds on the memory needed to parse one byte of JSON, and to parse and render one pair.
const GROWTH: usize = 16;
const PAIR_BYTES: usize = 256;

pub(super) fn decode(mut file: impl Read + Seek) -> io::Result<Hp2pReport> {
    let (text, is_alone) = json(&mut file)?;
    let mut scan = SizeScan::default();
    let outcome = scan.take(text, is_alone);
    let is_ours = scan.format.as_deref() == Some(FORMAT);
    // A later version may have another layout, so report the version instead of the parse error.
    let problem = match (outcome, scan.version) {
        (_, Some(version)) if is_ours && version != VERSION => {
            format!("it is of version {version}, and this oxccl reads version {VERSION}")
        }
        (Ok(()), Some(_)) if is_ours => return parse(file, &scan),
        (Ok(()), _) => NOT_A_REPORT.into(),
        (Err(ScanError::TooLarge), _) => format!(
            "it holds far more than a report of its ranks does, by byte {} of its JSON",
            scan.bytes
        ),
        (Err(ScanError::Json(error)), _) if error.is_io() => return Err(error.into()),
        (Err(ScanError::Json(error)), _) if is_ours && error.is_data() => error.to_string(),
        (Err(ScanError::Json(error)), _) => format!("{NOT_A_REPORT}. As JSON: {error}"),
    };
    Err(io::Error::other(problem))
}

fn parse(mut file: impl Read + Seek, scan: &SizeScan) -> io::Result<Hp2pReport> {
    let pairs = scan.ranks.unwrap_or(0).pow(2) / 2;
    check_memory_for(pairs * PAIR_BYTES + scan.other_bytes * GROWTH)?;
    let text = json(&mut file)?.0.take(scan.bytes);
    let report = Hp2pReport::deserialize(&mut serde_json::Deserializer::from_reader(text))?;
    let is_whole = report.pairs.fits(report.ranks.len());
    if is_whole { Ok(report) } else { Err(io::Error::other(PAIRS_MISMATCH)) }
}

/// Returns the file's text from the start of its JSON, and whether the file is plain JSON and not
/// an HTML page.
fn json<F: Read + Seek>(file: &mut F) -> io::Result<(impl BufRead, bool)> {
    let is_page = {
        let mut text = text(&mut *file)?;
        !text.fill_buf()?.trim_ascii_start().starts_with(b"{") && html::skip_to_data(&mut text)?
    };
    let mut text = text(file)?;
    if is_page {
        html::skip_to_data(&mut text)?;
    }
    Ok((text, !is_page))
}

/// Decodes the whole file as UTF-8, unless a byte order mark names another encoding.
fn text(mut file: impl Read + Seek) -> io::Result<impl BufRead> {
    file.rewind()?;
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(BufReader::new(decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(file)))
}
