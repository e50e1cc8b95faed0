//! Collectives on the memory of GPUs. `docs/gpu.md` has the rules, and what has run where.
//!
//! Calls are ordered on a stream, and return without waiting for the device:
//!
//! ```no_run
//! use oxccl::{Config, Sum, device::op};
//!
//! let world = oxccl::init()?;
//! let devices = Config::new().devices("cuda")?;
//! let device = &devices[world.rank() % devices.len()];
//! let ranks = world.on_device(device)?;
//!
//! let (stream, data) = (device.stream()?, device.allocate::<f32>(1024)?);
//! stream.write(&data, &[1.0_f32; 1024])?;
//! ranks.enqueue(&stream, op::all_reduce(&data, &data, Sum))?;
//! ranks.synchronize()?;
//! let mut first = [0.0_f32];
//! stream.read(data.slice(..1), &mut first)?;
//! assert_eq!(first[0], world.size() as f32);
//! # Ok::<(), oxccl::Error>(())
//! ```
//!
//! Memory and streams from another library come in through [`Span::from_raw`] and
//! [`StreamRef::from_raw`].

mod bind;
mod communicator;
mod memory;
pub mod op;
mod stream;

use std::{fmt, sync::Arc};

pub use communicator::{DeviceCommunicator, Group};
pub use memory::Buffer;
use oxccl_abi::{DeviceBox, DeviceProperties, Outcome, PluginBox, PluginKind};
pub use oxccl_streams::Route;
pub use stream::{Graph, Stream, StreamRef};

pub use crate::untyped::{Call, DataType, ReduceOp, Reduction, Span};
use crate::{Config, Error, ErrorKind, Result, plugins::Catalogue};

/// One GPU.
#[derive(Clone)]
pub struct Device {
    vendor: Arc<str>,
    plugin: Arc<DeviceBox>,
    number: usize,
    properties: Arc<DeviceProperties>,
}

impl Config {
    /// The devices of the plugin called `vendor`, such as `cuda` or `rocm`, by the vendor's
    /// numbers. There is at least one: with no driver or no device, the error says why.
    pub fn devices(&self, vendor: &str) -> Result<Vec<Device>> {
        let mut catalogue = Catalogue::search(&self.values, &self.settings()?);
        let names = catalogue.names(PluginKind::DEVICE);
        let found = if names.iter().any(|name| name == vendor) {
            Device::all(&mut catalogue, vendor)
        } else {
            let rejected = catalogue.found.rejected().iter();
            let rejected: String = rejected.map(|one| format!("; passed over {one}")).collect();
            Err(format!(
                "there is no device plugin {vendor:?}; found {names:?}{rejected}. Add its folder \
                 to OXCCL_PLUGIN_PATH"
            ))
        };
        found.map_err(|why| Error::new(ErrorKind::Plugin, why))
    }
}

impl Device {
    /// Starts a plugin, or says why it is unavailable.
    pub(crate) fn all(
        catalogue: &mut Catalogue,
        vendor: &str,
    ) -> std::result::Result<Vec<Self>, String> {
        let start = |plugin: &PluginBox, host| {
            plugin.device(host).and_then(|started| match started.devices() {
                Outcome::ROk(all) if all.is_empty() => Outcome::RErr("it has no devices".into()),
                all => all.map(|all| (Arc::new(started), all)),
            })
        };
        let (plugin, all) = catalogue.start_named((PluginKind::DEVICE, start), None, vendor)?;
        let device = |(number, properties)| Self {
            vendor: vendor.into(),
            plugin: plugin.clone(),
            number,
            properties: Arc::new(properties),
        };
        Ok(all.into_iter().enumerate().map(device).collect())
    }

    /// The name of its plugin.
    pub fn vendor(&self) -> &str {
        &self.vendor
    }

    /// Its number, as the vendor's library counts.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The name of its model.
    pub fn name(&self) -> &str {
        &self.properties.name
    }

    /// Its folder under `/sys/devices`, or an empty string where that is unknown.
    pub fn pci_path(&self) -> &str {
        &self.properties.pci_path
    }

    /// Whether the vendor's library has it as the calling thread's current device.
    pub fn is_current(&self) -> Result<bool> {
        Ok(self.asked("find the current device", self.plugin.current())? == self.number)
    }

    /// What a [`Span`] must have for the memory at `address`: the device's own, managed memory or
    /// pinned host memory. It is none for pageable memory, and an error for another device's.
    pub fn address_of(&self, address: u64) -> Result<Option<u64>> {
        let holder =
            self.asked("look at an address", self.plugin.recognise(address))?.into_option();
        if holder == Some(self.number) {
            return Ok(Some(address));
        }
        let found = self.asked("look at an address", self.plugin.locate(self.number, address))?;
        match (found.into_option(), holder) {
            (None, Some(other)) => Err(Error::invalid(format!(
                "{address:#x} is not memory of {self}, but of device {other}"
            ))),
            (found, _) => Ok(found),
        }
    }

    fn asked<T>(&self, doing: impl fmt::Display, answer: Outcome<T>) -> Result<T> {
        answer.into_result().map_err(|why| self.error(format_args!("cannot {doing}: {why}")))
    }

    fn error(&self, text: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Device, format!("{self}: {text}"))
    }

    /// Fails unless `what` is of this device, being of `owner`.
    fn must_own(&self, what: impl fmt::Display, owner: &Self) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        Err(Error::invalid(format!("{what} is of {owner}, and must be of {self}")))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        (&self.vendor, self.number) == (&other.vendor, other.number)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {}", self.vendor, self.number)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({})", self.name())
    }
}
