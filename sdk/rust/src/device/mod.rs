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

use std::fmt;

use oxccl_abi::Outcome;
use oxccl_context::{Gpu, PluginRegistry};

use crate::{Config, Error, ErrorKind, Result};

pub use communicator::{DeviceCommunicator, Group};
pub use memory::Buffer;
pub use oxccl_device::Route;
pub use stream::{Graph, Stream, StreamRef};

pub use crate::untyped::{Call, DataType, ReduceOp, Reduction, Span};

/// One GPU.
#[derive(Clone)]
pub struct Device(Gpu);

impl Config {
    /// The devices of the plugin called `vendor`, such as `cuda` or `rocm`, by the vendor's
    /// numbers. There is at least one: with no driver or no device, the error says why.
    pub fn devices(&self, vendor: &str) -> Result<Vec<Device>> {
        let gpus = PluginRegistry::search(&self.0, &self.0.settings()?).start_devices(vendor)?;
        Ok(gpus.into_iter().map(Device).collect())
    }
}

impl Device {
    /// The name of its plugin.
    pub fn vendor(&self) -> &str {
        &self.0.vendor
    }

    /// Its number, as the vendor's library counts.
    pub fn number(&self) -> usize {
        self.0.number
    }

    /// The name of its model.
    pub fn name(&self) -> &str {
        &self.0.properties.name
    }

    /// Its folder under `/sys/devices`, or an empty string where that is unknown.
    pub fn pci_path(&self) -> &str {
        &self.0.properties.pci_path
    }

    /// Whether the vendor's library has it as the calling thread's current device.
    pub fn is_current(&self) -> Result<bool> {
        Ok(self.asked("find the current device", self.0.plugin.current())? == self.0.number)
    }

    /// What a [`Span`] must have for the memory at `address`: the device's own, managed memory or
    /// pinned host memory. It is none for pageable memory, and an error for another device's.
    pub fn address_of(&self, address: u64) -> Result<Option<u64>> {
        let holder =
            self.asked("look at an address", self.0.plugin.recognise(address))?.into_option();
        if holder == Some(self.0.number) {
            return Ok(Some(address));
        }
        let found =
            self.asked("look at an address", self.0.plugin.locate(self.0.number, address))?;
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
        (&self.0.vendor, self.0.number) == (&other.0.vendor, other.0.number)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {}", self.0.vendor, self.0.number)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({})", self.name())
    }
}
