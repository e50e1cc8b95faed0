//! One page that holds the report, its charts' code and plotly.js.

use std::io::{self, BufRead, Read, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::report::Report;
use crate::summary::Summary;

pub(super) const PLOTLY: &str = include_str!(concat!(env!("OUT_DIR"), "/plotly.js"));
const BODY: &str = include_str!("../../page/report.html");
const CHARTS: &str = include_str!("../../page/report.js");

const REPORT_TAG: &str = r#"<script type="application/json" id="report">"#;
const SUMMARY_TAG: &str = r#"<script type="application/json" id="summary">"#;
const END_TAG: &str = "</script>";

/// JSON that no text in it can break out of a script element, and whose many `f32`s are short.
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

pub(super) fn encode(report: &Report, plotly: &str) -> Vec<u8> {
    let mut page = Vec::from(BODY);
    embed(&mut page, REPORT_TAG, report);
    embed(&mut page, SUMMARY_TAG, &Summary::of(report));
    for script in [plotly, CHARTS] {
        page.extend(format!("\n<script>{script}{END_TAG}\n").as_bytes());
    }
    page
}

/// A user's `script`, with an escape in any string of it that would end its element.
pub(super) fn inlined(script: &str) -> String {
    script.replace("</script", r"<\/script")
}

/// Reads a page up to the JSON of its report, and says whether it has one.
pub(super) fn skip_to_data(page: &mut impl BufRead) -> io::Result<bool> {
    let (tag, mut matched) = (REPORT_TAG.as_bytes(), 0);
    for byte in page.bytes() {
        // The tag's first byte is nowhere else in it, so a match can begin anew only there.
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
