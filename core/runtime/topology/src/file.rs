//! Reads a topology file in NCCL's XML.

use std::{
    collections::BTreeMap,
    error::Error,
    iter,
    path::{Path, PathBuf},
};

use quick_xml::{
    Reader, XmlVersion,
    events::{BytesStart, Event},
};

use crate::{PciPosition, notation};

const MAX_DEPTH: usize = 32;
const MAX_ENTRIES: usize = 1024;

/// Why a topology file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use the topology file {path:?}: {cause}")]
pub struct FileError {
    path: PathBuf,
    cause: String,
}

/// A kind of device that a topology file lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// A GPU or another accelerator.
    Gpu,
    /// A network adapter.
    Nic,
}

/// A `<pci>` element, or a `<net>` outside any.
#[derive(Debug, Default)]
pub(crate) struct FileEntry {
    pub(crate) bus_id: Option<String>,
    pub(crate) kind: Option<DeviceKind>,
    pub(crate) position: PciPosition,
    /// The name and speed of each of an adapter's ports.
    pub(crate) ports: Vec<(String, u64)>,
}

/// The contents of a topology file.
#[derive(Debug, Default)]
pub(crate) struct TopologyFile {
    pub(crate) entries: Vec<FileEntry>,
    /// The cores of each NUMA node.
    pub(crate) cores: BTreeMap<u32, Vec<u8>>,
}

/// The state that an open XML element passes to its children.
#[derive(Clone, Default)]
struct OpenElement {
    name: String,
    /// The position of a child `<pci>` element.
    position: PciPosition,
    /// The index of the entry for the nearest enclosing `<pci>`.
    entry: Option<usize>,
}

impl TopologyFile {
    pub(crate) fn read(path: &Path) -> Result<Self, FileError> {
        let error = |cause: String| FileError { path: path.into(), cause };
        let bytes = oxccl_settings::read_file(path, 1).map_err(|e| error(e.to_string()))?;
        let text = str::from_utf8(&bytes).map_err(|e| error(format!("it is not UTF-8: {e}")))?;
        let text = text.trim_start_matches('\u{feff}');
        let mut reader = Reader::from_str(text);
        Self::parse(&mut reader).map_err(|cause| {
            let before = text.trim_end().bytes().take(reader.buffer_position() as usize);
            error(format!("line {}: {cause}", 1 + before.filter(|&byte| byte == b'\n').count()))
        })
    }

    fn parse(reader: &mut Reader<&[u8]>) -> Result<Self, String> {
        reader.config_mut().expand_empty_elements = true;
        let mut parsed = Self::default();
        let mut open = Vec::<OpenElement>::new();
        let mut has_root = false;
        loop {
            match reader.read_event().map_err(describe_error)? {
                Event::Start(_) if open.len() == MAX_DEPTH => {
                    return Err(format!("elements nest deeper than the limit of {MAX_DEPTH}"));
                }
                Event::Start(_) if open.is_empty() && has_root => {
                    return Err("an element follows </system>".into());
                }
                Event::Start(tag) => {
                    has_root = true;
                    open.push(parsed.enter(&XmlElement::new(&tag)?, open.last())?);
                }
                Event::End(_) => drop(open.pop()),
                Event::Text(text) if !text.trim().is_empty() => {
                    return Err("there is text where only elements belong".into());
                }
                Event::Eof => break,
                _ => {}
            }
        }
        match open.last() {
            Some(scope) => Err(format!("the file ends inside {:?}", scope.name)),
            None if has_root => Ok(parsed),
            None => Err("there is no <system> element".into()),
        }
    }

    fn enter(
        &mut self,
        element: &XmlElement,
        parent: Option<&OpenElement>,
    ) -> Result<OpenElement, String> {
        let name = element.name.clone();
        let Some(parent) = parent else {
            if name != "system" {
                return Err(format!("the outermost element is {name:?}, and must be <system>"));
            }
            // RCCL writes version 2, which differs only in what is ignored here.
            element.get("version", "1 or 2", |text| matches!(text, "1" | "2").then_some(()))?;
            return Ok(OpenElement { name, ..OpenElement::default() });
        };
        let mut scope = OpenElement { name, ..parent.clone() };
        match scope.name.as_str() {
            "cpu" => {
                let node = element.get("numaid", "a number", |text| text.parse::<i32>().ok())?;
                let cores = element.get("affinity", "a hexadecimal mask", notation::core_mask)?;
                scope.position.numa_node = node.and_then(|node| node.try_into().ok());
                self.cores.extend(scope.position.numa_node.zip(cores));
            }
            "pci" => {
                let bus_id = element.get("busid", "like 0000:3b:00.0", notation::bus_id)?;
                let bus_id = bus_id.ok_or("a <pci> has no busid")?;
                let class = element.get("class", "like 0x030200", |text| {
                    u32::from_str_radix(text.to_lowercase().trim_start_matches("0x"), 16).ok()
                })?;
                let kind = match class.map(|class| class >> 16) {
                    Some(0x02) => Some(DeviceKind::Nic),
                    Some(0x03 | 0x12) => Some(DeviceKind::Gpu),
                    _ => None,
                };
                scope.entry = Some(self.add(Some(bus_id.clone()), kind, &scope.position)?);
                scope.position.switches.push(bus_id);
            }
            "gpu" | "nic" => {
                let kind = if scope.name == "gpu" { DeviceKind::Gpu } else { DeviceKind::Nic };
                if let Some(entry) = scope.entry {
                    self.entries[entry].kind = Some(kind);
                }
            }
            "net" => {
                let speed = element.get("speed", "a number", |text| text.parse::<i64>().ok())?;
                if let Some(name) = element.attributes.get("name") {
                    let add = || self.add(None, Some(DeviceKind::Nic), &scope.position);
                    let entry = scope.entry.map_or_else(add, Ok)?;
                    self.entries[entry]
                        .ports
                        .push((name.clone(), speed.unwrap_or(0).max(0) as u64));
                    self.check_size()?;
                }
            }
            _ => {}
        }
        Ok(scope)
    }

    fn add(
        &mut self,
        bus_id: Option<String>,
        kind: Option<DeviceKind>,
        at: &PciPosition,
    ) -> Result<usize, String> {
        self.entries.push(FileEntry { bus_id, kind, position: at.clone(), ports: Vec::new() });
        self.check_size().map(|()| self.entries.len() - 1)
    }

    fn check_size(&self) -> Result<(), String> {
        match self.entries.iter().map(|entry| entry.ports.len().max(1)).sum() {
            0..=MAX_ENTRIES => Ok(()),
            _ => Err(format!("there are more devices than the limit of {MAX_ENTRIES}")),
        }
    }
}

/// Formats a parser error and its causes on one line. The causes may quote the file.
fn describe_error(error: impl Error) -> String {
    let causes = iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    text.replace(char::is_control, " ")
}

struct XmlElement {
    name: String,
    /// The attributes that are not blank.
    attributes: BTreeMap<String, String>,
}

impl XmlElement {
    fn new(tag: &BytesStart<'_>) -> Result<Self, String> {
        let mut attributes = BTreeMap::new();
        for attribute in tag.attributes() {
            let attribute =
                attribute.map_err(|e| format!("a bad attribute: {}", describe_error(e)))?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0);
            let value = value.map_err(describe_error)?;
            if !value.trim().is_empty() {
                attributes.insert(attribute.key.0.into(), value.trim().into());
            }
        }
        Ok(Self { name: tag.name().0.into(), attributes })
    }

    /// Parses an optional attribute. Fails if the attribute is present and `parse` rejects it.
    fn get<T>(
        &self,
        key: &str,
        expected: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(text) = self.attributes.get(key) else { return Ok(None) };
        let bad = || format!("the {key} of a <{}> is {text:?}, and must be {expected}", self.name);
        parse(text).map(Some).ok_or_else(bad)
    }
}
