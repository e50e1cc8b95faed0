//! A first pass over a report's JSON, which keeps none of it.
//!
//! JSON can grow eightfold as it is parsed, so a report is parsed only once this has found it no
//! larger than a real one of as many ranks. The pass stops at the first thing that is too large.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The most ranks. Their pairs alone would not fit in the largest file that is read.
const MOST_RANKS: usize = 1 << 15;

/// The most bytes of text, white space included, for a rank, for one figure of a pair, and for all
/// the rest together. A real report has a few times less, even when it is indented.
const RANK_BYTES: usize = 4096;
const FIGURE_BYTES: usize = 128;
const OTHER_BYTES: usize = 8 << 20;

pub(super) const UNEVEN: &str = "its pairs do not match its ranks";

/// What the pass found, as far as it got.
#[derive(Default)]
pub(super) struct Survey {
    pub(super) format: Option<String>,
    pub(super) version: Option<u32>,
    /// How many ranks the list of them has, and so how many rows each triangle.
    pub(super) ranks: Option<usize>,
    /// The bytes that were read, and those of them that are neither ranks nor pairs.
    pub(super) bytes: u64,
    pub(super) other_bytes: usize,
}

/// Why the pass stopped.
pub(super) enum Stop {
    Bloated,
    Json(serde_json::Error),
}

impl Survey {
    /// Surveys the JSON value that `text` starts with. If it `is_alone`, nothing may follow it.
    pub(super) fn take(&mut self, text: impl Read, is_alone: bool) -> Result<(), Stop> {
        let allowance = Cell::new(OTHER_BYTES);
        let mut text = Metered { text, allowance: &allowance, bytes: 0, is_spent: false };
        let mut json = serde_json::Deserializer::from_reader(&mut text);
        let visit = Visit { part: Part::Report, survey: self, allowance: &allowance };
        let outcome =
            visit.deserialize(&mut json).and_then(|()| if is_alone { json.end() } else { Ok(()) });
        (self.bytes, self.other_bytes) = (text.bytes, OTHER_BYTES.saturating_sub(allowance.get()));
        outcome.map_err(|error| if text.is_spent { Stop::Bloated } else { Stop::Json(error) })
    }
}

/// Text that fails to be read once its allowance is spent.
struct Metered<'a, R> {
    text: R,
    allowance: &'a Cell<usize>,
    bytes: u64,
    is_spent: bool,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.text.read(buffer)?;
        let left = self.allowance.get().checked_sub(read);
        self.is_spent |= left.is_none();
        self.allowance.set(left.ok_or(io::ErrorKind::FileTooLarge)?);
        self.bytes += read as u64;
        Ok(read)
    }
}

/// The parts of a report that grow with its ranks, and the objects that hold them.
#[derive(Clone, Copy)]
enum Part {
    Report,
    Ranks,
    Pairs,
    Triangle,
    /// The row of a triangle that must have this many figures.
    Row(usize),
}

struct Visit<'a> {
    part: Part,
    survey: &'a mut Survey,
    allowance: &'a Cell<usize>,
}

impl Visit<'_> {
    fn of(&mut self, part: Part) -> Visit<'_> {
        Visit { part, survey: self.survey, allowance: self.allowance }
    }
}

impl<'de> DeserializeSeed<'de> for Visit<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        match self.part {
            Part::Report | Part::Pairs => json.deserialize_map(self),
            Part::Ranks | Part::Triangle | Part::Row(_) => json.deserialize_seq(self),
        }
    }
}

impl<'de> Visitor<'de> for Visit<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_object = matches!(self.part, Part::Report | Part::Pairs);
        f.write_str(if is_object { "an object" } else { "a list" })
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            match (self.part, name.as_str()) {
                (Part::Pairs, _) => fields.next_value_seed(self.of(Part::Triangle))?,
                (_, "format") => self.survey.format = Some(fields.next_value()?),
                (_, "version") => self.survey.version = Some(fields.next_value()?),
                (_, "ranks") => fields.next_value_seed(self.of(Part::Ranks))?,
                (_, "pairs") => fields.next_value_seed(self.of(Part::Pairs))?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        // The list of ranks and the triangles may come in any order, and the first sets the length
        // of the others.
        let (length, item_bytes) = match self.part {
            Part::Row(figures) => (Some(figures), FIGURE_BYTES),
            Part::Ranks => (self.survey.ranks, RANK_BYTES),
            _ => (self.survey.ranks, FIGURE_BYTES),
        };
        // Each item has an allowance of its own, and leaves the one outside the list as it was.
        let (outer, mut count) = (self.allowance.get(), 0);
        while count <= length.unwrap_or(MOST_RANKS) {
            self.allowance.set(item_bytes);
            let item = match self.part {
                Part::Triangle => items.next_element_seed(self.of(Part::Row(count)))?,
                _ => items.next_element::<IgnoredAny>()?.map(drop),
            };
            if item.is_none() {
                break;
            }
            count += 1;
        }
        self.allowance.set(outer);
        if count > MOST_RANKS || length.is_some_and(|length| length != count) {
            return Err(de::Error::custom(UNEVEN));
        }
        if !matches!(self.part, Part::Row(_)) {
            self.survey.ranks = Some(count);
        }
        Ok(())
    }
}
