//! A plugin that has been initialised, and the functions of it that concern no connection.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int},
    ptr::null_mut,
    sync::{Mutex, MutexGuard},
};

use oxccl_nccl_abi::{
    HANDLE_BYTES, Logger, MEMORY_BITS, MESSAGE_LIMIT, NetConfig, NetDeviceProperties, NetTable,
    Opaque, Out, SUCCESS, Status,
};
use oxccl_sdk::{Error, NetDevice, PerProcess, Result, lock};

use crate::{
    log::{call, note},
    search::Export,
};

/// A listener's address. Plugins keep structures in it, so it is aligned for any.
#[derive(Clone)]
#[repr(C, align(16))]
pub(crate) struct Handle(pub(crate) [u8; HANDLE_BYTES]);

pub(crate) struct Instance {
    /// As it was after `init`, in which some plugins fill it in.
    pub(crate) table: NetTable,
    pub(crate) version: u8,
    /// From version 11, what `init` made.
    context: Opaque,
}

// SAFETY: NCCL too calls a plugin from several threads, and only the plugin uses the context.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}

/// How `init` went for each table, by address, of the versions that are initialised only once.
fn initialised() -> MutexGuard<'static, BTreeMap<usize, Result<()>>> {
    static INITIALISED: Mutex<BTreeMap<usize, Result<()>>> = Mutex::new(BTreeMap::new());
    lock(&INITIALISED)
}

/// Held around every `init` and `finalize`, which NCCL never runs two of at a time.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: PerProcess<Mutex<()>> = PerProcess::new();
    lock(TURN.get())
}

extern "C" fn no_profiler(_: Out, _: c_int, _: Opaque, _: i64, _: Opaque) -> Status {
    SUCCESS
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

const NO_WISHES: NetConfig = NetConfig { traffic_class: -1 };

impl Instance {
    pub(crate) fn start(export: Export, logger: Logger) -> Result<Self> {
        let Export { table: source, version } = export;
        let _alone = take_turn();
        let mut initialised = initialised();
        // SAFETY: the symbol's name gave the version, and only `init` writes a table.
        let read = || unsafe { NetTable::read(source, version) };
        let (table, mut context, mut config) = (read(), null_mut(), NO_WISHES);
        let (log, profiler) = (Some(logger), Some(no_profiler as _));
        // SAFETY: each form is that of the table's version.
        let init = || unsafe {
            Some(match version {
                ..10 => table.init.v6?(log),
                10 => table.init.v10?(log, profiler),
                11.. => table.init.v11?(&mut context, 0, &mut config, log, profiler),
            })
        };
        match version {
            ..11 => initialised.entry(source.addr()).or_insert_with(|| call("init", init)).clone(),
            11.. => call("init", init),
        }?;
        Ok(Self { table: read(), version, context })
    }

    pub(crate) fn name(&self) -> String {
        // SAFETY: a table's name is a C string.
        unsafe { owned(self.table.name) }
    }

    /// Its devices, and the largest message that all of them take.
    pub(crate) fn devices(&self) -> Result<(Vec<NetDevice>, usize)> {
        let (mut count, mut devices, mut limit) = (0, Vec::new(), MESSAGE_LIMIT);
        // SAFETY: it writes only the count.
        call("devices", || Some(unsafe { self.table.devices?(&mut count) }))?;
        for number in 0..count {
            let mut room = NetDeviceProperties::default();
            let room = (&raw mut room).cast();
            // SAFETY: no version's properties are larger than the latest, and they hold C strings.
            let (properties, name, pci_path) = unsafe {
                call("getProperties", || Some(self.table.properties?(number, room)))?;
                let properties @ NetDeviceProperties { name, pci_path, .. } =
                    NetDeviceProperties::read(room, self.version);
                (properties, owned(name), owned(pci_path))
            };
            if properties.offload != 0 {
                return Err(Error::new(format!("its device {name} needs NCCL's own GPU kernels")));
            }
            let taken = MEMORY_BITS.iter().filter(|(_, bit)| properties.memory & bit != 0);
            let mut device = NetDevice::new(name);
            device.pci_path = pci_path;
            device.speed = properties.speed.try_into().unwrap_or(0);
            device.memory = taken.map(|&(kind, _)| kind).collect();
            devices.push(device);
            if properties.message_limit > 0 {
                limit = limit.min(properties.message_limit);
            }
        }
        Ok((devices, limit))
    }

    /// Returns a listener, and fills in its `handle`.
    pub(crate) fn listen(&self, device: c_int, handle: &mut Handle) -> Result<Opaque> {
        let (listen, handle, mut made) = (&self.table.listen, handle.0.as_mut_ptr(), null_mut());
        // SAFETY: each form is that of the table's version.
        call("listen", || unsafe {
            Some(match self.version {
                ..11 => listen.v6?(device, handle, &mut made),
                11.. => listen.v11?(self.context, device, handle, &mut made),
            })
        })?;
        Ok(made)
    }

    /// Returns a connection, or null if it must be asked again, with the same `handle`.
    pub(crate) fn connect(&self, device: c_int, handle: &mut Handle) -> Result<Opaque> {
        let (connect, handle) = (&self.table.connect, handle.0.as_mut_ptr());
        let (mut made, mut on_gpu, mut config) = (null_mut(), null_mut(), NO_WISHES);
        // SAFETY: each form is that of the table's version.
        call("connect", || unsafe {
            Some(match self.version {
                ..7 => connect.v6?(device, handle, &mut made),
                7..10 => connect.v7?(device, handle, &mut made, &mut on_gpu),
                10 => connect.v10?(device, &mut config, handle, &mut made, &mut on_gpu),
                11.. => connect.v11?(self.context, device, handle, &mut made, &mut on_gpu),
            })
        })?;
        Ok(made)
    }

    /// Returns a connection, or null if it must be asked again.
    ///
    /// # Safety
    /// The `listener` must be open, and have given no connection yet.
    pub(crate) unsafe fn accept(&self, listener: Opaque) -> Result<Opaque> {
        let (mut made, mut on_gpu) = (null_mut(), null_mut());
        // SAFETY: the caller's promise, and each form is that of the table's version.
        call("accept", || unsafe {
            Some(match self.version {
                ..7 => self.table.accept.v6?(listener, &mut made),
                7.. => self.table.accept.v7?(listener, &mut made, &mut on_gpu),
            })
        })?;
        Ok(made)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(finalize) = self.table.finalize {
            let _alone = take_turn();
            // SAFETY: every listener and connection holds the instance, so all are closed.
            note(call("finalize", || Some(unsafe { finalize(self.context) })));
        }
    }
}
