//! Listening, connecting and accepting, as jobs for the [`crew`].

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
    channel::Channel,
    comm::Comm,
    connection::Wire,
    crew::{self, Promise},
    instance::{Handle, Instance},
    log::{call, note},
};

/// How long an `accept` must outlast its listener to count as blocked.
const BLOCKED: Duration = Duration::from_millis(100);

/// One of a plugin's devices.
#[derive(Clone)]
pub(crate) struct Port {
    pub(crate) plugin: Arc<Instance>,
    pub(crate) device: c_int,
    pub(crate) message_limit: usize,
}

/// The steps that get a connection from `obtain`, and then greet over it.
///
/// The step that gets it also polls it. A plugin that connects on a thread of its own waits for
/// that thread there, and the connection must not be closed before.
fn establish(
    message_limit: usize,
    mut obtain: impl FnMut() -> Result<Option<Comm>>,
) -> impl FnMut() -> Result<Option<Box<Channel>>> {
    let mut greeting = None;
    move || {
        if greeting.is_none() {
            greeting = obtain()?.map(|comm| Channel::open(comm, message_limit)).transpose()?;
        }
        let is_over = greeting.as_mut().map_or(Ok(false), Channel::greet)?;
        Ok(greeting.take_if(|_| is_over).map(Box::new))
    }
}

impl Port {
    /// The steps that connect to a listener.
    pub(crate) fn dial(self, handle: Handle) -> impl FnMut() -> Result<Option<Box<Channel>>> {
        // Plugins keep their progress in the handle, so it must not move.
        let (Self { plugin, device, message_limit }, mut handle) = (self, Box::new(handle));
        let connect = move || Ok(Comm::new(&plugin, plugin.connect(device, &mut handle)?, true));
        establish(message_limit, connect)
    }

    pub(crate) fn listen(self) -> Result<Door> {
        let mut handle = Handle([0; HANDLE_BYTES]);
        let raw = self.plugin.listen(self.device, &mut handle)?;
        let open = Listening { plugin: self.plugin.clone(), raw, is_accepting: Arc::default() };
        let is_accepting = Arc::downgrade(&open.is_accepting);
        let mut open = Some(open);
        let accept = move || {
            let comm = open.as_ref().map_or(Ok(None), Listening::accept)?;
            open.take_if(|_| comm.is_some());
            Ok(comm)
        };
        let arrival = Promise::of(establish(self.message_limit, accept))?;
        Ok(Door { port: self, handle, is_accepting, arrival })
    }
}

/// A plugin's listener. As under NCCL, it gives one connection and is then closed.
struct Listening {
    plugin: Arc<Instance>,
    raw: Opaque,
    is_accepting: Arc<AtomicBool>,
}

// SAFETY: it is used by one thread at a time.
unsafe impl Send for Listening {}

impl Listening {
    fn accept(&self) -> Result<Option<Comm>> {
        self.is_accepting.store(true, Relaxed);
        // SAFETY: the listener is open, and is dropped once it has given a connection.
        let raw = unsafe { self.plugin.accept(self.raw) };
        self.is_accepting.store(false, Relaxed);
        Ok(Comm::new(&self.plugin, raw?, false))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        // SAFETY: the listener is open, and is not used again.
        note(call("closeListen", || Some(unsafe { self.plugin.table.close_listen?(self.raw) })));
    }
}

/// A listener, as the runtime sees it.
pub(crate) struct Door {
    port: Port,
    handle: Handle,
    /// Gone once the plugin's listener is closed.
    is_accepting: Weak<AtomicBool>,
    arrival: Promise<Box<Channel>>,
}

impl Listener for Door {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.handle.0.into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        Ok(self.arrival.take()?.map(|channel| Box::new(Wire::Open(channel)) as _))
    }
}

impl Drop for Door {
    /// Only a connection frees a thread that is blocked in `accept`, so this makes one if need be.
    fn drop(&mut self) {
        if self.is_accepting.strong_count() == 0 {
            return;
        }
        let (is_accepting, dropped) = (self.is_accepting.clone(), Instant::now());
        let mut knock = self.port.clone().dial(self.handle.clone());
        note(crew::run(move || match is_accepting.upgrade().map(|flag| flag.load(Relaxed)) {
            Some(true) if dropped.elapsed() >= BLOCKED => !matches!(knock(), Ok(None)),
            Some(_) => false,
            None => true,
        }));
    }
}
