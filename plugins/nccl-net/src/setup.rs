//! Listening, connecting and accepting, as tasks for the [`connect_pool`].

use std::{
    ffi::c_int,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use oxccl_nccl_abi::{HANDLE_BYTES, Opaque};
use oxccl_sdk::{Connection, Listener, Result};

use crate::{
    channel::SizedChannel,
    comm::NetComm,
    connect_pool::{self, PendingResult},
    connection::NcclNetConnection,
    instance::{NcclHandle, PluginInstance},
    log::{call, log_close_error},
};

/// How long an `accept` must continue after its listener is dropped to count as blocked.
const BLOCKED: Duration = Duration::from_millis(100);

/// One of a plugin's devices.
#[derive(Clone)]
pub(crate) struct PluginDevice {
    pub(crate) plugin: Arc<PluginInstance>,
    pub(crate) device: c_int,
    pub(crate) message_limit: usize,
}

/// Returns a task's step function, which gets a connection from `obtain` and then runs the
/// handshake.
///
/// The step that gets the connection also polls it. A plugin that connects on its own thread waits
/// for that thread in the poll, and the connection must not be closed before then.
fn establish(
    message_limit: usize,
    mut obtain: impl FnMut() -> Result<Option<NetComm>>,
) -> impl FnMut() -> Result<Option<Box<SizedChannel>>> {
    let mut channel = None;
    move || {
        if channel.is_none() {
            channel = obtain()?.map(|comm| SizedChannel::open(comm, message_limit)).transpose()?;
        }
        let is_over = channel.as_mut().map_or(Ok(false), SizedChannel::handshake)?;
        Ok(channel.take_if(|_| is_over).map(Box::new))
    }
}

impl PluginDevice {
    /// Returns the step function that connects to a listener.
    pub(crate) fn connect(
        self,
        handle: NcclHandle,
    ) -> impl FnMut() -> Result<Option<Box<SizedChannel>>> {
        // Plugins keep their state in the handle, so it must not move.
        let Self { plugin, device, message_limit } = self;
        let mut handle = Box::new(handle);
        let connect = move || Ok(NetComm::new(&plugin, plugin.connect(device, &mut handle)?, true));
        establish(message_limit, connect)
    }

    pub(crate) fn listen(self) -> Result<NcclNetListener> {
        let mut handle = NcclHandle([0; HANDLE_BYTES]);
        let raw = self.plugin.listen(self.device, &mut handle)?;
        let open = RawListener { plugin: self.plugin.clone(), raw, is_accepting: Arc::default() };
        let is_accepting = Arc::downgrade(&open.is_accepting);
        let mut open = Some(open);
        let accept = move || {
            let comm = open.as_ref().map_or(Ok(None), RawListener::accept)?;
            open.take_if(|_| comm.is_some());
            Ok(comm)
        };
        let arrival = PendingResult::spawn_task(establish(self.message_limit, accept))?;
        Ok(NcclNetListener { device: self, handle, is_accepting, arrival })
    }
}

/// A plugin's listener. As under NCCL, it accepts one connection and is then closed.
struct RawListener {
    plugin: Arc<PluginInstance>,
    raw: Opaque,
    is_accepting: Arc<AtomicBool>,
}

// SAFETY: only one thread at a time uses the listener.
unsafe impl Send for RawListener {}

impl RawListener {
    fn accept(&self) -> Result<Option<NetComm>> {
        self.is_accepting.store(true, Relaxed);
        // SAFETY: the listener is open, and is dropped once it has given a connection.
        let raw = unsafe { self.plugin.accept(self.raw) };
        self.is_accepting.store(false, Relaxed);
        Ok(NetComm::new(&self.plugin, raw?, false))
    }
}

impl Drop for RawListener {
    fn drop(&mut self) {
        log_close_error(call("closeListen", || {
            // SAFETY: the listener is open, and is not used again.
            Some(unsafe { self.plugin.table.close_listen?(self.raw) })
        }));
    }
}

/// The SDK's [`Listener`] over a plugin's listener.
pub(crate) struct NcclNetListener {
    device: PluginDevice,
    handle: NcclHandle,
    /// Dangling once the plugin's listener is closed.
    is_accepting: Weak<AtomicBool>,
    arrival: PendingResult<Box<SizedChannel>>,
}

impl Listener for NcclNetListener {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.handle.0.into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        Ok(self.arrival.take()?.map(|channel| Box::new(NcclNetConnection::Open(channel)) as _))
    }
}

impl Drop for NcclNetListener {
    /// Only a connection can free a thread that is blocked in `accept`, so make one if needed.
    fn drop(&mut self) {
        if self.is_accepting.strong_count() == 0 {
            return;
        }
        let is_accepting = self.is_accepting.clone();
        let dropped = Instant::now();
        let mut unblock = self.device.clone().connect(self.handle.clone());
        log_close_error(connect_pool::run(move || {
            match is_accepting.upgrade().map(|flag| flag.load(Relaxed)) {
                Some(true) if dropped.elapsed() >= BLOCKED => !matches!(unblock(), Ok(None)),
                Some(_) => false,
                None => true,
            }
        }));
    }
}
