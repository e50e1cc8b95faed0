//! Collectives on GPU memory. `docs/gpu.md` has the rules, and says what has been tested where.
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
mod registration;
mod stream;

use std::fmt;

use oxccl_abi::Outcome;
use oxccl_context::{Gpu, PluginRegistry};

use crate::{Config, Error, ErrorKind, Result};

pub use communicator::{DeviceCommunicator, Group};
pub use memory::Buffer;
pub use oxccl_device::{DeviceMemoryUse, Route};
pub use registration::DeviceRegistration;
pub use stream::{Graph, Stream, StreamRef};

pub use crate::untyped::{Call, DataType, ReduceOp, Reduction, Span};

/// One GPU.
#[derive(Clone)]
pub struct Device(Gpu);

impl Config {
    /// Lists the devices of the plugin named `vendor`, such as `cuda` or `rocm`, in the vendor's
    /// order. The list is never empty: with no driver or no device, the call fails and says why.
    pub fn devices(&self, vendor: &str) -> Result<Vec<Device>> {
        let gpus = PluginRegistry::search(&self.0, &self.0.settings()?).start_devices(vendor)?;
        Ok(gpus.into_iter().map(Device).collect())
    }
}

impl Device {
    /// The name of the device's plugin.
    pub fn vendor(&self) -> &str {
        &self.0.vendor
    }

    /// The device's number in the vendor's library.
    pub fn number(&self) -> usize {
        self.0.number
    }

    /// The device's model name.
    pub fn name(&self) -> &str {
        &self.0.properties.name
    }

    /// The device's directory under `/sys/devices`, or an empty string if that is unknown.
    pub fn pci_path(&self) -> &str {
        &self.0.properties.pci_path
    }

    /// Whether this is the calling thread's current device in the vendor's library.
    pub fn is_current(&self) -> Result<bool> {
        Ok(self.check("find the current device", self.0.plugin.current())? == self.0.number)
    }

    /// The address that a [`Span`] must use for the memory at `address`, if that is this device's
    /// memory, managed memory or pinned host memory. Returns `None` for pageable memory, and an
    /// error for another device's memory.
    pub fn address_of(&self, address: u64) -> Result<Option<u64>> {
        let holder =
            self.check("query an address", self.0.plugin.recognise(address))?.into_option();
        if holder == Some(self.0.number) {
            return Ok(Some(address));
        }
        let found = self.check("query an address", self.0.plugin.locate(self.0.number, address))?;
        match (found.into_option(), holder) {
            (None, Some(other)) => Err(Error::invalid(format!(
                "{address:#x} is not memory of {self}, but of device {other}"
            ))),
            (found, _) => Ok(found),
        }
    }

    fn check<T>(&self, doing: impl fmt::Display, answer: Outcome<T>) -> Result<T> {
        answer.into_result().map_err(|why| self.error(format_args!("cannot {doing}: {why}")))
    }

    fn error(&self, text: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Device, format!("{self}: {text}"))
    }

    /// Fails unless `owner`, the device that `what` belongs to, is this device.
    fn check_same_device(&self, what: impl fmt::Display, owner: &Self) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        Err(Error::invalid(format!("{what} belongs to {owner}, and must belong to {self}")))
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
