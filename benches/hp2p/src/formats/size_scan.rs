//! A first pass over a report's JSON, which checks sizes and stores nothing.
//!
//! Parsed JSON can be eight times as large as its text. A report is therefore parsed only after
//! this pass has found it no larger than a real report with the same number of ranks. The pass
//! stops at the first item that is too large.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The maximum number of ranks. The pairs of more ranks would not fit in the largest accepted file.
const MAX_RANKS: usize = 1 << 15;

/// Limits on the text, including white space, of one rank, of one value of a pair, and of all other
/// fields together. A real report is several times smaller, even when indented.
const RANK_BYTES: usize = 4096;
const FIGURE_BYTES: usize = 128;
const OTHER_BYTES: usize = 8 << 20;

pub(super) const PAIRS_MISMATCH: &str = "its pairs do not match its ranks";

/// What the pass found before it finished or stopped.
#[derive(Default)]
pub(super) struct SizeScan {
    pub(super) format: Option<String>,
    pub(super) version: Option<u32>,
    /// The length of the rank list, which is also the number of rows in each triangle.
    pub(super) ranks: Option<usize>,
    /// The bytes that were read, and those of them that are neither ranks nor pairs.
    pub(super) bytes: u64,
    pub(super) other_bytes: usize,
}

/// Why the pass stopped.
pub(super) enum ScanError {
    TooLarge,
    Json(serde_json::Error),
}

impl SizeScan {
    /// Scans the JSON value at the start of `text`. If `is_alone`, nothing may follow the value.
    pub(super) fn take(&mut self, text: impl Read, is_alone: bool) -> Result<(), ScanError> {
        let byte_budget = Cell::new(OTHER_BYTES);
        let mut text =
            LimitedReader { text, byte_budget: &byte_budget, bytes: 0, is_exhausted: false };
        let mut json = serde_json::Deserializer::from_reader(&mut text);
        let visit = ScanVisitor { part: JsonPart::Report, scan: self, byte_budget: &byte_budget };
        let outcome =
            visit.deserialize(&mut json).and_then(|()| if is_alone { json.end() } else { Ok(()) });
        self.bytes = text.bytes;
        self.other_bytes = OTHER_BYTES.saturating_sub(byte_budget.get());
        outcome.map_err(|error| {
            if text.is_exhausted { ScanError::TooLarge } else { ScanError::Json(error) }
        })
    }
}

/// A reader that fails once its byte budget is used up.
struct LimitedReader<'a, R> {
    text: R,
    byte_budget: &'a Cell<usize>,
    bytes: u64,
    is_exhausted: bool,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.text.read(buffer)?;
        let left = self.byte_budget.get().checked_sub(read);
        self.is_exhausted |= left.is_none();
        self.byte_budget.set(left.ok_or(io::ErrorKind::FileTooLarge)?);
        self.bytes += read as u64;
        Ok(read)
    }
}

/// The parts of a report that grow with its ranks, and the objects that hold them.
#[derive(Clone, Copy)]
enum JsonPart {
    Report,
    Ranks,
    Pairs,
    Triangle,
    /// The row of a triangle that must have this many figures.
    Row(usize),
}

struct ScanVisitor<'a> {
    part: JsonPart,
    scan: &'a mut SizeScan,
    byte_budget: &'a Cell<usize>,
}

impl ScanVisitor<'_> {
    fn of(&mut self, part: JsonPart) -> ScanVisitor<'_> {
        ScanVisitor { part, scan: self.scan, byte_budget: self.byte_budget }
    }
}

impl<'de> DeserializeSeed<'de> for ScanVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        match self.part {
            JsonPart::Report | JsonPart::Pairs => json.deserialize_map(self),
            JsonPart::Ranks | JsonPart::Triangle | JsonPart::Row(_) => json.deserialize_seq(self),
        }
    }
}

impl<'de> Visitor<'de> for ScanVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_object = matches!(self.part, JsonPart::Report | JsonPart::Pairs);
        f.write_str(if is_object { "an object" } else { "a list" })
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            match (self.part, name.as_str()) {
                (JsonPart::Pairs, _) => fields.next_value_seed(self.of(JsonPart::Triangle))?,
                (_, "format") => self.scan.format = Some(fields.next_value()?),
                (_, "version") => self.scan.version = Some(fields.next_value()?),
                (_, "ranks") => fields.next_value_seed(self.of(JsonPart::Ranks))?,
                (_, "pairs") => fields.next_value_seed(self.of(JsonPart::Pairs))?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        // The list of ranks and the triangles may come in any order, and the first sets the length
        // of the others.
        let (length, item_bytes) = match self.part {
            JsonPart::Row(figures) => (Some(figures), FIGURE_BYTES),
            JsonPart::Ranks => (self.scan.ranks, RANK_BYTES),
            _ => (self.scan.ranks, FIGURE_BYTES),
        };
        // Each item has its own byte budget. The enclosing budget is restored after the list.
        let outer = self.byte_budget.get();
        let mut count = 0;
        while count <= length.unwrap_or(MAX_RANKS) {
            self.byte_budget.set(item_bytes);
            let item = match self.part {
                JsonPart::Triangle => items.next_element_seed(self.of(JsonPart::Row(count)))?,
                _ => items.next_element::<IgnoredAny>()?.map(drop),
            };
            if item.is_none() {
                break;
            }
            count += 1;
        }
        self.byte_budget.set(outer);
        if count > MAX_RANKS || length.is_some_and(|length| length != count) {
            return Err(de::Error::custom(PAIRS_MISMATCH));
        }
        if !matches!(self.part, JsonPart::Row(_)) {
            self.scan.ranks = Some(count);
        }
        Ok(())
    }
}
