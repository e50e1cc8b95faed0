//! One page that holds the report, its charts' code and plotly.js.

use std::io::{self, BufRead, Read, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::report::Hp2pReport;
use crate::summary::Summary;

pub(super) const PLOTLY: &str = include_str!(concat!(env!("OUT_DIR"), "/plotly.js"));
const BODY: &str = include_str!("../../page/report.html");
const CHARTS: &str = include_str!("../../page/report.js");

const REPORT_TAG: &str = r#"<script type="application/json" id="report">"#;
const SUMMARY_TAG: &str = r#"<script type="application/json" id="summary">"#;
const END_TAG: &str = "</script>";

/// A JSON formatter that escapes `<`, so that no text can close the script element, and that
/// shortens `f32` values.
struct Embedded;

impl Formatter for Embedded {
    fn write_f32<W: ?Sized + Write>(&mut self, out: &mut W, value: f32) -> io::Result<()> {
        out.write_all(oxccl_chart::figure(value.into(), 4).as_bytes())
    }

    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        out.write_all(text.replace('<', r"\u003c").as_bytes())
    }
}

fn embed(page: &mut Vec<u8>, tag: &str, value: &impl Serialize) {
    page.extend(tag.as_bytes());
    let written = value.serialize(&mut Serializer::with_formatter(&mut *page, Embedded));
    written.expect("its keys are all text, and memory takes any bytes");
    page.extend(END_TAG.as_bytes());
}

pub(super) fn encode(report: &Hp2pReport, plotly: &str) -> Vec<u8> {
    let mut page = Vec::from(BODY);
    embed(&mut page, REPORT_TAG, report);
    embed(&mut page, SUMMARY_TAG, &Summary::of(report));
    for script in [plotly, CHARTS] {
        page.extend(format!("\n<script>{script}{END_TAG}\n").as_bytes());
    }
    page
}

/// Escapes `</script` in a user's script, which would otherwise close the script element.
pub(super) fn inlined(script: &str) -> String {
    script.replace("</script", r"<\/script")
}

/// Skips to the JSON of the page's report. Returns false if the page has no report.
pub(super) fn skip_to_data(page: &mut impl BufRead) -> io::Result<bool> {
    let tag = REPORT_TAG.as_bytes();
    let mut matched = 0;
    for byte in page.bytes() {
        // The tag's first byte occurs only once in the tag, so a new match can only begin there.
        matched = match byte? {
            byte if byte == tag[matched] => matched + 1,
            byte => usize::from(byte == tag[0]),
        };
        if matched == tag.len() {
            return Ok(true);
        }
    }
    Ok(false)
}
