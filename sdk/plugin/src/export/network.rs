//! The one network that all of NCCL's communicators share, and its devices.

use std::{
    ffi::{CString, c_int, c_void},
    ptr,
    sync::{Arc, Mutex, MutexGuard},
};

use oxccl_abi::NetBox;
use oxccl_nccl_abi::{Logger, MEMORY_BITS, MESSAGE_LIMIT, NetDeviceProperties, Opaque, Status};
use oxccl_os::lock;

use super::{checked, host::host, run_exported};
use crate::{Error, Plugin, Result, bridge::describe};

pub(super) struct ExportedNet {
    pub(super) net: NetBox,
    pub(super) needs_registration: bool,
    devices: Vec<ExportedDevice>,
}

/// Owns the strings, because NCCL keeps pointers to them.
struct ExportedDevice {
    name: CString,
    pci_path: CString,
    memory: c_int,
    speed: c_int,
}

/// One reference to the network for each `init` without a `finalize`. NCCL unloads the library
/// after the last `finalize`, so the network must be dropped then.
fn users() -> MutexGuard<'static, Vec<Arc<ExportedNet>>> {
    static USERS: Mutex<Vec<Arc<ExportedNet>>> = Mutex::new(Vec::new());
    lock(&USERS)
}

impl ExportedNet {
    fn start(plugin: fn() -> Plugin, logger: Option<Logger>) -> Result<Self> {
        let host = host(logger);
        let net = checked(checked(describe(plugin))?.net(host))?;
        let translate = |device: oxccl_abi::NetDevice| {
            let taken = MEMORY_BITS.iter().filter(|(kind, _)| device.memory.contains(kind));
            Ok(ExportedDevice {
                name: CString::new(device.name.as_str())?,
                pci_path: CString::new(device.pci_path.as_str())?,
                memory: taken.map(|(_, bit)| bit).sum(),
                speed: device.speed.try_into().unwrap_or(c_int::MAX),
            })
        };
        let devices = checked(net.devices())?.into_iter().map(translate).collect::<Result<_>>()?;
        Ok(Self { needs_registration: checked(net.properties())?.needs_registration, net, devices })
    }

    pub(super) fn get() -> Result<Arc<Self>> {
        users().first().cloned().ok_or_else(|| Error::new("the network's init has not succeeded"))
    }

    /// Checks a device number from NCCL.
    pub(super) fn index(&self, device: c_int) -> Result<usize> {
        let index = usize::try_from(device).ok().filter(|&index| index < self.devices.len());
        index.ok_or_else(|| Error::new(format!("the network has no device {device}")))
    }
}

pub(super) fn start(plugin: fn() -> Plugin, logger: Option<Logger>) -> Result<()> {
    let mut users = users();
    let network = match users.first() {
        Some(network) => Arc::clone(network),
        None => Arc::new(ExportedNet::start(plugin, logger)?),
    };
    users.push(network);
    Ok(())
}

pub(super) extern "C" fn finalize(_context: Opaque) -> Status {
    run_exported(|| {
        users().pop();
        Ok(())
    })
}

pub(super) unsafe fn devices(count: *mut c_int) -> Result<()> {
    // SAFETY: NCCL's plugin contract guarantees that `count` is writable.
    unsafe { count.write(ExportedNet::get()?.devices.len().try_into()?) };
    Ok(())
}

pub(super) unsafe extern "C" fn properties<const VERSION: u8>(
    number: c_int,
    target: *mut c_void,
) -> Status {
    run_exported(|| {
        let network = ExportedNet::get()?;
        let index = network.index(number)?;
        let ExportedDevice { name, pci_path, memory, speed } = &network.devices[index];
        let properties = NetDeviceProperties {
            name: name.as_ptr(),
            pci_path: if pci_path.is_empty() { ptr::null() } else { pci_path.as_ptr() },
            guid: index as u64,
            memory: *memory,
            speed: *speed,
            connection_limit: 1 << 16,
            group_limit: 1,
            member_count: 1,
            members: [number, 0, 0, 0],
            message_limit: MESSAGE_LIMIT,
            collective_limit: MESSAGE_LIMIT,
            batch_limit: 1,
            rail: -1,
            plane: -1,
            ..NetDeviceProperties::default()
        };
        // SAFETY: NCCL's plugin contract guarantees that `target` has room for this version's
        // properties.
        unsafe { properties.write(target, VERSION) };
        Ok(())
    })
}
