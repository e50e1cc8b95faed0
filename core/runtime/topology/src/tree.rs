//! A host's PCI tree, from sysfs with overrides from a topology file.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    DeviceKind, FileError, PciDevice, PciPosition, RankLocation,
    file::{FileEntry, TopologyFile},
    notation,
};

/// The file in which NVIDIA's topology daemon describes the hardware under a virtual machine.
const DEFAULT_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// The layout of a host.
#[derive(Debug)]
pub struct Topology {
    pub(crate) sysfs: PathBuf,
    file: Option<PathBuf>,
    parsed: TopologyFile,
}

impl Topology {
    /// Loads this host's topology with overrides from `file`, or from the default file if that
    /// exists.
    pub fn load(file: Option<&Path>) -> Result<Self, FileError> {
        let file = file.or_else(|| Some(Path::new(DEFAULT_FILE)).filter(|file| file.exists()));
        let parsed = file.map(TopologyFile::read).transpose()?.unwrap_or_default();
        Ok(Self { sysfs: "/sys".into(), file: file.map(Into::into), parsed })
    }

    /// The file that was read.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The devices of one kind in the file, in file order. Each adapter port is one device.
    pub fn listed(&self, kind: DeviceKind) -> Vec<PciDevice> {
        let devices = |entry: &FileEntry| {
            let whole = entry.bus_id.clone().filter(|_| entry.ports.is_empty()).map(|id| (id, 0));
            let device = |(name, speed)| PciDevice {
                name,
                bus_id: entry.bus_id.clone(),
                speed,
                position: entry.position.clone(),
            };
            entry.ports.iter().cloned().chain(whole).map(device).collect::<Vec<_>>()
        };
        self.parsed.entries.iter().filter(|e| e.kind == Some(kind)).flat_map(devices).collect()
    }

    /// The position of a host-memory rank: the NUMA node that has all of the rank's cores, if any.
    pub fn position_of(&self, location: &RankLocation) -> PciPosition {
        let directories =
            fs::read_dir(self.sysfs.join("devices/system/node")).into_iter().flatten();
        let node = |directory: fs::DirEntry| {
            let number: u32 = directory.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let cores = fs::read_to_string(directory.path().join("cpumap")).ok()?;
            Some((number, notation::core_mask(&cores)?))
        };
        let mut from_sysfs: BTreeMap<_, _> = directories.flatten().filter_map(node).collect();
        from_sysfs.retain(|node, _| !self.parsed.cores.contains_key(node));
        let node_with_cores =
            self.parsed.cores.iter().chain(&from_sysfs).find(|node| location.is_within(node.1));
        PciPosition { numa_node: node_with_cores.map(|node| *node.0), switches: Vec::new() }
    }

    /// Locates a plugin's device. `pci_path` is the device's directory in sysfs, and may be empty.
    pub fn locate(&self, name: &str, pci_path: &str, speed: u64) -> PciDevice {
        // Some drivers add a directory of their own below the PCI device's directory.
        let directory_id = |directory: &Path| notation::bus_id(directory.file_name()?.to_str()?);
        let directory =
            Path::new(pci_path).ancestors().find(|directory| directory_id(directory).is_some());
        let ids = directory.into_iter().flat_map(Path::ancestors).map_while(directory_id);
        // A switch is two levels in sysfs, an upstream port and a downstream port. It is identified
        // by the upstream port.
        let mut upwards = ids.step_by(2);
        let bus_id = upwards.next();

        let named = self.parsed.entries.iter().find_map(|entry| {
            entry.ports.iter().find(|port| port.0 == name).map(|port| (entry, port.1))
        });
        let own = bus_id.as_deref().and_then(|id| {
            // Files list a card with several ports once, as its first function.
            self.entry(id).or_else(|| self.entry(&format!("{}.0", id.split_once('.')?.0)))
        });
        let mut position = match own.or(named.map(|named| named.0)) {
            Some(entry) => entry.position.clone(),
            None => self.position_below(upwards),
        };
        position.numa_node = position
            .numa_node
            .or_else(|| fs::read_to_string(directory?.join("numa_node")).ok()?.trim().parse().ok());
        let speed = named.map(|named| named.1).filter(|&speed| speed > 0).unwrap_or(speed);
        PciDevice { name: name.into(), bus_id, speed, position }
    }

    /// The position below `switches`, which are listed lowest first. The first switch that the file
    /// lists takes its position from the file.
    fn position_below(&self, mut switches: impl Iterator<Item = String>) -> PciPosition {
        let Some(lowest) = switches.next() else { return PciPosition::default() };
        let listed = self.entry(&lowest).map(|entry| entry.position.clone());
        let mut position = listed.unwrap_or_else(|| self.position_below(switches));
        position.switches.push(lowest);
        position
    }

    fn entry(&self, bus_id: &str) -> Option<&FileEntry> {
        self.parsed.entries.iter().find(|entry| entry.bus_id.as_deref() == Some(bus_id))
    }
}
