//! A plugin's connection. The service thread registers memory on it and closes it, and the progress
//! thread moves its data.

use std::{
    ffi::c_int,
    mem,
    ptr::{self, null_mut},
    sync::{Arc, Mutex},
};

use oxccl_nccl_abi::{DEVICE_MEMORY, HOST_MEMORY, Opaque};
use oxccl_sdk::{DmaBuf, Error, MemoryKind, Result, lock};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{NET, instance::PluginInstance};

/// Registered memory. `region` is what the plugin returned, which may be the same for several.
#[derive(Clone, Copy)]
pub(crate) struct Registered {
    pub(crate) address: usize,
    pub(crate) size: usize,
    pub(crate) region: usize,
}

impl Registered {
    pub(crate) fn part(self, offset: usize, size: usize) -> Self {
        assert!(offset + size <= self.size, "a part lies inside its memory");
        Self { address: self.address + offset, size, ..self }
    }

    pub(crate) fn start(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    fn region(self) -> Opaque {
        ptr::with_exposed_provenance_mut(self.region)
    }
}

/// A transfer or a flush that the plugin has accepted.
#[derive(Clone, Copy)]
pub(crate) struct Request(Opaque);

// SAFETY: the value means something only to the plugin.
unsafe impl Send for Request {}

/// What must be undone when the connection closes.
#[derive(Default)]
struct Resources {
    regions: Vec<usize>,
    mappings: Vec<Registered>,
}

/// Nothing is freed unless it is [closed](Self::close), since the plugin may still use it.
pub(crate) struct NetComm {
    plugin: Arc<PluginInstance>,
    raw: Opaque,
    pub(crate) sends: bool,
    /// `None` once it is closed.
    resources: Mutex<Option<Resources>>,
}

// SAFETY: NCCL also creates a connection on one thread and uses it on another.
unsafe impl Send for NetComm {}
// SAFETY: NCCL also registers memory on one thread while another moves data.
unsafe impl Sync for NetComm {}

/// Converts a size for a function that takes an `int`.
fn narrow(size: usize) -> Result<c_int> {
    size.try_into().map_err(|_| Error::new(format!("its interface cannot express {size} bytes")))
}

/// The service thread's calls.
impl NetComm {
    /// Takes the result of `connect` or `accept`, unless it is null.
    pub(crate) fn new(plugin: &Arc<PluginInstance>, raw: Opaque, sends: bool) -> Option<Self> {
        let resources = Mutex::new(Some(Resources::default()));
        (!raw.is_null()).then(|| Self { plugin: plugin.clone(), raw, sends, resources })
    }

    /// # Safety
    /// The memory must stay valid until it is deregistered, or the connection is closed.
    pub(crate) unsafe fn register(
        &self,
        (address, size, kind): (usize, usize, MemoryKind),
        source: Option<DmaBuf>,
    ) -> Result<Registered> {
        let mut resources = lock(&self.resources);
        let resources = resources.as_mut().ok_or_else(|| Error::new("it has been closed"))?;
        let table = &self.plugin.table;
        let start = ptr::with_exposed_provenance_mut(address);
        let kind = if kind == MemoryKind::HOST { HOST_MEMORY } else { DEVICE_MEMORY };
        let raw = self.raw;
        let mut created = null_mut();
        // SAFETY: the caller keeps the memory valid, and each union field matches the table's
        // version.
        unsafe {
            match (source, self.plugin.version) {
                (Some(DmaBuf { descriptor, offset }), _) => NET.call("regMrDmaBuf", || {
                    let register = table.register_dma_buf?;
                    Some(register(raw, start, size, kind, offset, descriptor, &mut created))
                }),
                (None, ..8) => narrow(size).and_then(|size| {
                    NET.call("regMr", || {
                        Some(table.register.v6?(raw, start, size, kind, &mut created))
                    })
                }),
                (None, 8..) => NET.call("regMr", || {
                    Some(table.register.v8?(raw, start, size, kind, &mut created))
                }),
            }
        }?;
        let region = created.expose_provenance();
        resources.regions.push(region);
        Ok(Registered { address, size, region })
    }

    /// Maps and registers host memory that lasts until the connection is closed. It has pages of
    /// its own, because a forked child may lack a registered page.
    pub(crate) fn allocate(&self, size: usize) -> Result<Registered> {
        let size = size.next_multiple_of(rustix::param::page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses where the new pages go.
        let pages = unsafe { mm::mmap_anonymous(null_mut(), size, access, MapFlags::PRIVATE) };
        let pages = pages.map_err(|e| Error::new(format!("cannot map {size} bytes: {e}")))?;
        // SAFETY: `close` unmaps the pages only after it has deregistered them.
        let registered =
            unsafe { self.register((pages.expose_provenance(), size, MemoryKind::HOST), None) };
        match (&registered, lock(&self.resources).as_mut()) {
            (Ok(memory), Some(resources)) => resources.mappings.push(*memory),
            // SAFETY: the pages were mapped above, and are not registered.
            _ => drop(unsafe { mm::munmap(pages, size) }),
        }
        registered
    }

    /// Ends a registration, unless closing has ended it.
    pub(crate) fn deregister(&self, region: usize) -> Result<()> {
        let mut resources = lock(&self.resources);
        let Some(Resources { regions, .. }) = resources.as_mut() else { return Ok(()) };
        let position = regions.iter().rposition(|&known| known == region);
        regions.swap_remove(position.ok_or_else(|| Error::new("there is no such registration"))?);
        // SAFETY: the registration was in `regions`.
        unsafe { self.end_registration(region) }
    }

    /// # Safety
    /// The registration must be live, and belong to this connection.
    unsafe fn end_registration(&self, region: usize) -> Result<()> {
        let region = ptr::with_exposed_provenance_mut(region);
        // SAFETY: the caller guarantees the registration.
        NET.call("deregMr", || Some(unsafe { self.plugin.table.deregister?(self.raw, region) }))
    }

    /// Deregisters all memory and closes the connection, in NCCL's order.
    ///
    /// # Safety
    /// The progress thread must be done with the connection. If a request is in flight, that thread
    /// must have stopped, since a plugin may complete it while polling any other connection.
    pub(crate) unsafe fn close(&self) {
        let Some(Resources { regions, mappings }) = mem::take(&mut *lock(&self.resources)) else {
            return;
        };
        for region in regions.into_iter().rev() {
            // SAFETY: the registration was in `regions`.
            NET.log_close_error(unsafe { self.end_registration(region) });
        }
        let (name, close) = match self.sends {
            true => ("closeSend", self.plugin.table.close_send),
            false => ("closeRecv", self.plugin.table.close_receive),
        };
        // SAFETY: the connection was open, and is not used again.
        NET.log_close_error(NET.call(name, || Some(unsafe { close?(self.raw) })));
        for pages in mappings {
            // SAFETY: `allocate` mapped the pages, and the plugin has finished with them.
            let _ = unsafe { mm::munmap(pages.start().cast(), pages.size) };
        }
    }
}

/// The progress thread's calls. The connection must be open.
impl NetComm {
    /// Starts a send or a receive. Returns `None` if the plugin has no room for it yet.
    ///
    /// # Safety
    /// The memory must be left to the plugin until the request is done, or the connection closed.
    pub(crate) unsafe fn start(&self, memory: Registered) -> Result<Option<Request>> {
        let PluginInstance { table, version, .. } = &*self.plugin;
        let (raw, send, receive) = (self.raw, &table.send, &table.receive);
        let (mut at, mut size, mut region) = (memory.start(), memory.size, memory.region());
        let (mut short, mut tag, mut event) = (narrow(size)?, 0, null_mut());
        let mut request = null_mut();
        let out = &raw mut request;
        // SAFETY: the caller guarantees the memory, and each union field matches the table's version.
        unsafe {
            match self.sends {
                true => NET.call("isend", || {
                    Some(match version {
                        ..9 => send.v6?(raw, at, short, tag, region, out),
                        9 => send.v9?(raw, at, size, tag, region, out),
                        10.. => send.v10?(raw, at, size, tag, region, event, out),
                    })
                }),
                false => NET.call("irecv", || {
                    let (at, tag, region) = (&mut at, &mut tag, &mut region);
                    Some(match version {
                        ..9 => receive.v6?(raw, 1, at, &mut short, tag, region, out),
                        9 => receive.v9?(raw, 1, at, &mut size, tag, region, out),
                        10.. => receive.v10?(raw, 1, at, &mut size, tag, region, &mut event, out),
                    })
                }),
            }
        }?;
        Ok((!request.is_null()).then_some(Request(request)))
    }

    /// Starts making received data visible to a device. Returns `None` if that needs no request.
    ///
    /// # Safety
    /// As for [`Self::start`].
    pub(crate) unsafe fn flush(&self, memory: Registered) -> Result<Option<Request>> {
        let (mut at, mut size, mut region) =
            (memory.start(), narrow(memory.size)?, memory.region());
        let mut request = null_mut();
        // SAFETY: the caller guarantees the memory.
        NET.call("iflush", || unsafe {
            Some(self.plugin.table.flush?(
                self.raw,
                1,
                &mut at,
                &mut size,
                &mut region,
                &mut request,
            ))
        })?;
        Ok((!request.is_null()).then_some(Request(request)))
    }

    /// Whether a request is done. NCCL does not rely on the sizes that `test` reports, so some
    /// plugins report none, or wrong ones.
    ///
    /// # Safety
    /// The request must be this connection's, and must not have been found done.
    pub(crate) unsafe fn test(&self, Request(request): Request) -> Result<bool> {
        /// NCCL passes room for this many sizes.
        const SIZES: usize = 32;
        let (mut done, mut sizes) = (0, [0; SIZES]);
        NET.call("test", || {
            // SAFETY: the caller guarantees the request.
            Some(unsafe { self.plugin.table.test?(request, &mut done, sizes.as_mut_ptr()) })
        })?;
        Ok(done != 0)
    }
}
