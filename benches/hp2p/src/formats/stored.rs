//! Reads a report in HTML or JSON back, with memory in proportion to its ranks.

use std::io::{self, BufRead, BufReader, Read, Seek};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;

use super::survey::{Stop, Survey, UNEVEN};
use super::{check_room, html};
use crate::report::{FORMAT, Report, VERSION};

const FOREIGN: &str =
    "it is not a whole report in oxccl's HTML or JSON, or in HP2P's binary layout";

/// The most memory that parsing a byte of JSON takes, and that a pair takes to parse and to render.
const GROWTH: usize = 16;
const PAIR_BYTES: usize = 256;

pub(super) fn decode(mut file: impl Read + Seek) -> io::Result<Report> {
    let (text, is_alone) = json(&mut file)?;
    let mut survey = Survey::default();
    let outcome = survey.take(text, is_alone);
    let is_ours = survey.format.as_deref() == Some(FORMAT);
    // A later version may be laid out otherwise, so its number says more than where it failed.
    let problem = match (outcome, survey.version) {
        (_, Some(version)) if is_ours && version != VERSION => {
            format!("it is of version {version}, and this oxccl reads version {VERSION}")
        }
        (Ok(()), Some(_)) if is_ours => return parse(file, &survey),
        (Ok(()), _) => FOREIGN.into(),
        (Err(Stop::Bloated), _) => format!(
            "it holds far more than a report of its ranks does, by byte {} of its JSON",
            survey.bytes
        ),
        (Err(Stop::Json(error)), _) if error.is_io() => return Err(error.into()),
        (Err(Stop::Json(error)), _) if is_ours && error.is_data() => error.to_string(),
        (Err(Stop::Json(error)), _) => format!("{FOREIGN}. As JSON: {error}"),
    };
    Err(io::Error::other(problem))
}

fn parse(mut file: impl Read + Seek, survey: &Survey) -> io::Result<Report> {
    let pairs = survey.ranks.unwrap_or(0).pow(2) / 2;
    check_room(pairs * PAIR_BYTES + survey.other_bytes * GROWTH)?;
    let text = json(&mut file)?.0.take(survey.bytes);
    let report = Report::deserialize(&mut serde_json::Deserializer::from_reader(text))?;
    let is_whole = report.pairs.fits(report.ranks.len());
    if is_whole { Ok(report) } else { Err(io::Error::other(UNEVEN)) }
}

/// The text of a file from where its JSON starts, and whether that is all there is: it is not in a
/// page.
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

/// All of a file as UTF-8, which it is unless a byte order mark says otherwise.
fn text(mut file: impl Read + Seek) -> io::Result<impl BufRead> {
    file.rewind()?;
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(BufReader::new(decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(file)))
}
