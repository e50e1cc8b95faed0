//! A host's PCI tree: what sysfs shows, overlaid by a topology file.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    Device, FileError, Kind, Place, Position,
    file::{Entry, Listing},
    notation,
};

/// Where a hypervisor's daemon describes the hardware under a virtual machine.
const DEFAULT_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// The layout of a host.
#[derive(Debug)]
pub struct Topology {
    pub(crate) sysfs: PathBuf,
    file: Option<PathBuf>,
    listing: Listing,
}

impl Topology {
    /// This host, overlaid by `file`, or else by the default file if there is one.
    pub fn load(file: Option<&Path>) -> Result<Self, FileError> {
        let file = file.or_else(|| Some(Path::new(DEFAULT_FILE)).filter(|file| file.exists()));
        let listing = file.map(Listing::read).transpose()?.unwrap_or_default();
        Ok(Self { sysfs: "/sys".into(), file: file.map(Into::into), listing })
    }

    /// The file that was read.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The devices of one kind that the file lists, in its order. Each port counts as one.
    pub fn listed(&self, kind: Kind) -> Vec<Device> {
        let devices = |entry: &Entry| {
            let whole = entry.bus_id.clone().filter(|_| entry.ports.is_empty()).map(|id| (id, 0));
            let device = |(name, speed)| Device {
                name,
                bus_id: entry.bus_id.clone(),
                speed,
                position: entry.position.clone(),
            };
            entry.ports.iter().cloned().chain(whole).map(device).collect::<Vec<_>>()
        };
        self.listing.entries.iter().filter(|e| e.kind == Some(kind)).flat_map(devices).collect()
    }

    /// Where a rank in host memory is: on the NUMA node that has all its cores, if one does.
    pub fn position_of(&self, place: &Place) -> Position {
        let folders = fs::read_dir(self.sysfs.join("devices/system/node")).into_iter().flatten();
        let node = |folder: fs::DirEntry| {
            let number: u32 = folder.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let cores = fs::read_to_string(folder.path().join("cpumap")).ok()?;
            Some((number, notation::core_mask(&cores)?))
        };
        let mut shown: BTreeMap<_, _> = folders.flatten().filter_map(node).collect();
        shown.retain(|node, _| !self.listing.cores.contains_key(node));
        let home = self.listing.cores.iter().chain(&shown).find(|node| place.is_within(node.1));
        Position { numa_node: home.map(|node| *node.0), switches: Vec::new() }
    }

    /// Places a plugin's device, given its folder in sysfs, which may be empty.
    pub fn locate(&self, name: &str, pci_path: &str, speed: u64) -> Device {
        // Some drivers put a folder of their own below the PCI device's.
        let folder_id = |folder: &Path| notation::bus_id(folder.file_name()?.to_str()?);
        let folder = Path::new(pci_path).ancestors().find(|folder| folder_id(folder).is_some());
        let ids = folder.into_iter().flat_map(Path::ancestors).map_while(folder_id);
        // A switch takes two levels, a port each way, and goes by the name of the upper one.
        let mut upwards = ids.step_by(2);
        let bus_id = upwards.next();

        let named = self.listing.entries.iter().find_map(|entry| {
            entry.ports.iter().find(|port| port.0 == name).map(|port| (entry, port.1))
        });
        let own = bus_id.as_deref().and_then(|id| {
            // Files list a card with several ports once, as its first function.
            self.entry(id).or_else(|| self.entry(&format!("{}.0", id.split_once('.')?.0)))
        });
        let mut position = match own.or(named.map(|named| named.0)) {
            Some(entry) => entry.position.clone(),
            None => self.below(upwards),
        };
        position.numa_node = position
            .numa_node
            .or_else(|| fs::read_to_string(folder?.join("numa_node")).ok()?.trim().parse().ok());
        let speed = named.map(|named| named.1).filter(|&speed| speed > 0).unwrap_or(speed);
        Device { name: name.into(), bus_id, speed, position }
    }

    /// The position under some switches, lowest first. The file places the first that it lists.
    fn below(&self, mut switches: impl Iterator<Item = String>) -> Position {
        let Some(lowest) = switches.next() else { return Position::default() };
        let listed = self.entry(&lowest).map(|entry| entry.position.clone());
        let mut position = listed.unwrap_or_else(|| self.below(switches));
        position.switches.push(lowest);
        position
    }

    fn entry(&self, bus_id: &str) -> Option<&Entry> {
        self.listing.entries.iter().find(|entry| entry.bus_id.as_deref() == Some(bus_id))
    }
}
