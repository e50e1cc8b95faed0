//! An initialised plugin, and those of its functions that are not tied to a connection.

use std::{
    cell::UnsafeCell,
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int},
    ptr::null_mut,
    sync::{Mutex, MutexGuard},
};

use oxccl_nccl_abi::{
    HANDLE_BYTES, Logger, MEMORY_BITS, MESSAGE_LIMIT, NetConfig, NetDeviceProperties, NetTable,
    Opaque, Out, SUCCESS, Status,
};
use oxccl_nccl_loader::ExportedTable;
use oxccl_sdk::{Error, Host, NetDevice, PerProcess, Result, lock};

use crate::NET;

/// A listener's address. Plugins store structures in it, so it has the maximum alignment.
#[derive(Clone)]
#[repr(C, align(16))]
pub(crate) struct NcclHandle(pub(crate) [u8; HANDLE_BYTES]);

pub(crate) struct PluginInstance {
    /// A copy of the table from after `init`, because some plugins fill it in there.
    pub(crate) table: NetTable,
    pub(crate) version: u8,
    /// From version 11, the context that `init` created.
    context: Opaque,
    /// As under NCCL, it stays at one address for as long as the plugin may use it.
    config: Box<UnsafeCell<NetConfig>>,
}

// SAFETY: NCCL also calls a plugin from several threads, and only the plugin uses the context.
unsafe impl Send for PluginInstance {}
// SAFETY: NCCL also calls a plugin from several threads, and only the plugin uses the context.
unsafe impl Sync for PluginInstance {}

/// The result of `init` for each table, by address. Before version 11, a plugin is initialised only
/// once.
fn initialised() -> MutexGuard<'static, BTreeMap<usize, Result<()>>> {
    static INITIALISED: Mutex<BTreeMap<usize, Result<()>>> = Mutex::new(BTreeMap::new());
    lock(&INITIALISED)
}

/// Held around every `init` and `finalize`, because NCCL never runs two of them at once.
fn lock_init() -> MutexGuard<'static, ()> {
    static INIT_LOCK: PerProcess<Mutex<()>> = PerProcess::new();
    lock(INIT_LOCK.get())
}

extern "C" fn no_profiler(_: Out, _: c_int, _: Opaque, _: i64, _: Opaque) -> Status {
    SUCCESS
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller guarantees that `text` is null or a C string.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// What a plugin is told about the communicator that it will serve.
#[derive(Clone, Copy)]
pub(crate) struct CommParameters {
    /// The same on all ranks of a job, and 0 outside a job.
    id: u64,
    /// Negative for the plugin's default.
    traffic_class: c_int,
}

impl CommParameters {
    pub(crate) fn read(host: &Host) -> Self {
        let traffic_class = host.setting("NET_TRAFFIC_CLASS").and_then(|text| text.parse().ok());
        let id = host.setting("JOB_HASH").and_then(|text| text.parse().ok());
        Self { id: id.unwrap_or(0), traffic_class: traffic_class.unwrap_or(-1) }
    }
}

impl PluginInstance {
    pub(crate) fn start(
        export: ExportedTable,
        logger: Logger,
        comm: CommParameters,
    ) -> Result<Self> {
        let CommParameters { id, traffic_class } = comm;
        let ExportedTable { table: source, version } = export;
        let _init_guard = lock_init();
        let mut initialised = initialised();
        // SAFETY: the symbol's name gave the version, and only `init` writes a table.
        let read = || unsafe { NetTable::read(source, version) };
        let table = read();
        let mut context = null_mut();
        let config = Box::new(UnsafeCell::new(NetConfig { traffic_class }));
        let log = Some(logger);
        let profiler = Some(no_profiler as _);
        // SAFETY: each union field matches the table's version.
        let init = || unsafe {
            Some(match version {
                ..10 => table.init.v6?(log),
                10 => table.init.v10?(log, profiler),
                11.. => table.init.v11?(&mut context, id, config.get(), log, profiler),
            })
        };
        match version {
            ..11 => {
                initialised.entry(source.addr()).or_insert_with(|| NET.call("init", init)).clone()
            }
            11.. => NET.call("init", init),
        }?;
        Ok(Self { table: read(), version, context, config })
    }

    pub(crate) fn name(&self) -> String {
        // SAFETY: a table's name is a C string.
        unsafe { owned(self.table.name) }
    }

    /// The plugin's devices, and the largest message that all of them accept.
    pub(crate) fn devices(&self) -> Result<(Vec<NetDevice>, usize)> {
        let mut count = 0;
        let mut devices = Vec::new();
        let mut limit = MESSAGE_LIMIT;
        // SAFETY: the function writes only `count`.
        NET.call("devices", || Some(unsafe { self.table.devices?(&mut count) }))?;
        for number in 0..count {
            let mut storage = NetDeviceProperties::default();
            let storage = (&raw mut storage).cast();
            // SAFETY: no version's properties are larger than the latest, and they hold C strings.
            let (properties, name, pci_path) = unsafe {
                NET.call("getProperties", || Some(self.table.properties?(number, storage)))?;
                let properties @ NetDeviceProperties { name, pci_path, .. } =
                    NetDeviceProperties::read(storage, self.version);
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
    pub(crate) fn listen(&self, device: c_int, handle: &mut NcclHandle) -> Result<Opaque> {
        let listen = &self.table.listen;
        let handle = handle.0.as_mut_ptr();
        let mut created = null_mut();
        // SAFETY: each union field matches the table's version, and `handle` has `HANDLE_BYTES`.
        NET.call("listen", || unsafe {
            Some(match self.version {
                ..11 => listen.v6?(device, handle, &mut created),
                11.. => listen.v11?(self.context, device, handle, &mut created),
            })
        })?;
        Ok(created)
    }

    /// Returns a connection, or null if the call must be repeated with the same `handle`.
    pub(crate) fn connect(&self, device: c_int, handle: &mut NcclHandle) -> Result<Opaque> {
        let connect = &self.table.connect;
        let handle = handle.0.as_mut_ptr();
        let mut created = null_mut();
        let mut on_gpu = null_mut();
        // SAFETY: each union field matches the table's version, and `handle` has `HANDLE_BYTES`.
        NET.call("connect", || unsafe {
            Some(match self.version {
                ..7 => connect.v6?(device, handle, &mut created),
                7..10 => connect.v7?(device, handle, &mut created, &mut on_gpu),
                10 => connect.v10?(device, self.config.get(), handle, &mut created, &mut on_gpu),
                11.. => connect.v11?(self.context, device, handle, &mut created, &mut on_gpu),
            })
        })?;
        Ok(created)
    }

    /// Returns a connection, or null if the call must be repeated.
    ///
    /// # Safety
    /// The `listener` must be open, and have given no connection yet.
    pub(crate) unsafe fn accept(&self, listener: Opaque) -> Result<Opaque> {
        let mut created = null_mut();
        let mut on_gpu = null_mut();
        // SAFETY: the caller guarantees the listener, and each union field matches the table's
        // version.
        NET.call("accept", || unsafe {
            Some(match self.version {
                ..7 => self.table.accept.v6?(listener, &mut created),
                7.. => self.table.accept.v7?(listener, &mut created, &mut on_gpu),
            })
        })?;
        Ok(created)
    }

    /// # Safety
    /// The `listener` must be open, and is not used again.
    pub(crate) unsafe fn close_listener(&self, listener: Opaque) {
        // SAFETY: the caller guarantees the listener.
        let close = || Some(unsafe { self.table.close_listen?(listener) });
        NET.log_close_error(NET.call("closeListen", close));
    }
}

impl Drop for PluginInstance {
    fn drop(&mut self) {
        if let Some(finalize) = self.table.finalize {
            let _init_guard = lock_init();
            // SAFETY: whatever could still call the plugin holds the instance.
            NET.log_close_error(NET.call("finalize", || Some(unsafe { finalize(self.context) })));
        }
    }
}
