//! Listening, connecting and accepting, all of which the service thread does.
//!
//! NCCL never gives up a `connect` or an `accept` that it has begun, except by leaking it, and some
//! plugins could not survive that. So both go on after the runtime has lost interest, and the
//! connection that results is closed in the usual way.

use std::{
    ffi::c_int,
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use oxccl_nccl_abi::HANDLE_BYTES;
use oxccl_sdk::{Connection, Error, Listener, Result};

use crate::{
    channel::{Channel, Mailbox},
    comm::NetComm,
    connection::{DROPPED, NcclNetConnection},
    instance::{NcclHandle, PluginInstance},
    proxy::{Progress, Proxy},
    service::{STOPPED, Service},
};

/// How long a listener that has been dropped waits for its peer, before this rank connects to it.
const PEER_GRACE: Duration = Duration::from_millis(100);

/// What making a connection takes.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) plugin: Arc<PluginInstance>,
    pub(crate) service: Arc<Service>,
    pub(crate) progress: Arc<Progress>,
    pub(crate) device: c_int,
    pub(crate) message_limit: usize,
    pub(crate) group: Option<u64>,
}

impl Setup {
    pub(crate) fn connect(self, proxy: Arc<Proxy>, handle: NcclHandle) -> NcclNetConnection {
        let mailbox = Arc::<Mailbox>::default();
        let service = self.service.clone();
        service.poll(self.connect_task(handle, mailbox.clone()));
        NcclNetConnection::new(proxy, mailbox, true)
    }

    fn connect_task(self, handle: NcclHandle, mailbox: Arc<Mailbox>) -> impl FnMut(bool) -> bool {
        // Plugins keep their state in the handle, so it must not move.
        let mut handle = Box::new(handle);
        move |gives_up| {
            let raw = match gives_up {
                true => Err(Error::new(STOPPED)),
                false => self.plugin.connect(self.device, &mut handle),
            };
            self.finish(raw.map(|raw| NetComm::new(&self.plugin, raw, true)), &mailbox)
        }
    }

    /// Handles the result of a `connect` or an `accept`. Returns false if it must be repeated.
    fn finish(&self, result: Result<Option<NetComm>>, mailbox: &Arc<Mailbox>) -> bool {
        let Some(result) = result.transpose() else { return false };
        let start = |comm: NetComm| {
            let comm = Arc::new(comm);
            let options = (self.message_limit, self.group);
            let channel = Channel::open(&comm, mailbox.clone(), self.service.clone(), options);
            let added = channel.and_then(|channel| {
                self.progress.add(channel).then_some(()).ok_or_else(|| Error::new(STOPPED))
            });
            // SAFETY: the progress thread never had the connection.
            added.inspect_err(|_| unsafe { comm.close() }).map(|()| comm.clone())
        };
        match result.and_then(start) {
            Ok(comm) => mailbox.lock().comm = Some(comm),
            Err(why) => mailbox.fail(why),
        }
        true
    }

    pub(crate) fn listen(self, proxy: Arc<Proxy>) -> Result<NcclNetListener> {
        let (plugin, device) = (self.plugin.clone(), self.device);
        let (raw, handle) = self.service.call(move || {
            let mut handle = NcclHandle([0; HANDLE_BYTES]);
            Ok((plugin.listen(device, &mut handle)?.expose_provenance(), handle))
        })?;
        Ok(NcclNetListener { setup: self, handle, state: ListenerState::Unpolled(raw), proxy })
    }

    /// As under NCCL, a listener accepts one connection and is then closed. One whose `accept` fails
    /// or is given up is never closed.
    fn accept_task(self, listener: usize, mailbox: Arc<Mailbox>) -> impl FnMut(bool) -> bool {
        move |gives_up| {
            let listener = ptr::with_exposed_provenance_mut(listener);
            let raw = match gives_up {
                true => Err(Error::new(STOPPED)),
                // SAFETY: the listener is open, and the task ends once it has given a connection.
                false => unsafe { self.plugin.accept(listener) },
            };
            let comm = raw.map(|raw| NetComm::new(&self.plugin, raw, false));
            if let Ok(Some(_)) = comm {
                // SAFETY: the listener is open, and the task ends here.
                unsafe { self.plugin.close_listener(listener) };
            }
            self.finish(comm, &mailbox)
        }
    }
}

enum ListenerState {
    /// Holds the address of the plugin's listener.
    Unpolled(usize),
    Accepting(Arc<Mailbox>),
    Accepted,
}

/// The SDK's [`Listener`] over a plugin's listener.
pub(crate) struct NcclNetListener {
    setup: Setup,
    handle: NcclHandle,
    state: ListenerState,
    proxy: Arc<Proxy>,
}

impl Listener for NcclNetListener {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.handle.0.into())
    }

    // The runtime first calls this when its peer is about to connect, which is when NCCL does.
    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        if let ListenerState::Unpolled(listener) = self.state {
            let mailbox = Arc::<Mailbox>::default();
            self.setup.service.poll(self.setup.clone().accept_task(listener, mailbox.clone()));
            self.state = ListenerState::Accepting(mailbox);
        }
        let ListenerState::Accepting(mailbox) = &self.state else { return Ok(None) };
        let mailbox = mailbox.clone();
        if !mailbox.is_connected()? {
            return Ok(None);
        }
        self.state = ListenerState::Accepted;
        Ok(Some(Box::new(NcclNetConnection::new(self.proxy.clone(), mailbox, false))))
    }
}

impl Drop for NcclNetListener {
    fn drop(&mut self) {
        let Setup { plugin, service, .. } = &self.setup;
        match &self.state {
            _ if !self.proxy.process.is_current() => {}
            ListenerState::Accepted => {}
            &ListenerState::Unpolled(listener) => {
                let plugin = plugin.clone();
                let listener = move || ptr::with_exposed_provenance_mut(listener);
                // SAFETY: the listener is open, and nothing else has it.
                service.submit(move || unsafe { plugin.close_listener(listener()) });
            }
            // Only a connection ends an `accept`, so make one unless the peer does.
            ListenerState::Accepting(accepted) if accepted.is_connected() == Ok(false) => {
                let own = Arc::<Mailbox>::default();
                [&own, accepted].iter().for_each(|mailbox| mailbox.fail(Error::new(DROPPED)));
                let setup = Setup { group: None, ..self.setup.clone() };
                let mut connect = setup.connect_task(self.handle.clone(), own);
                let (accepted, dropped) = (accepted.clone(), Instant::now());
                let mut has_begun = false;
                service.poll(move |gives_up| {
                    if !has_begun && (gives_up || accepted.lock().comm.is_some()) {
                        return true;
                    }
                    has_begun = dropped.elapsed() >= PEER_GRACE;
                    has_begun && connect(gives_up)
                });
            }
            ListenerState::Accepting(accepted) => accepted.fail(Error::new(DROPPED)),
        }
    }
}
