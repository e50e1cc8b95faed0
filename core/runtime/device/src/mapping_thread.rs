//! The thread that maps the buffers which a rank's peers register, and that has the peers unmap the
//! rank's own. A rank has one if peers in other processes can read its device's memory.
//!
//! Mapping may wait for the device, so the progress thread must not do it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use oxccl_abi::{DeviceMemoryBox, Handle};
use oxccl_os::lock;

use crate::{
    deferred_free,
    mailbox::{Doorbell, Request},
    registry::BufferOwner,
    resources::DeviceResources,
};

/// How often the thread looks for buffers whose graphs are gone.
const INTERVAL: Duration = Duration::from_millis(20);

/// How often it looks for a moment between calls, while it has something to unmap or to free.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// Ends the thread when it is dropped.
pub(crate) struct MappingThread {
    doorbell: Doorbell,
    is_stopped: Arc<AtomicBool>,
}

struct Server {
    resources: Arc<DeviceResources>,
    /// Whether to map at all. Unmapping waits for the device, and may block the process's launches
    /// meanwhile, which is a deadlock if another of its ranks has yet to launch the same call.
    may_map: bool,
    /// The peers' buffers, by rank and id.
    mapped: BTreeMap<(usize, u64), DeviceMemoryBox>,
    /// What is to be unmapped, and what freed, as soon as that is safe.
    to_unmap: Vec<DeviceMemoryBox>,
    to_free: Vec<BufferOwner>,
}

impl MappingThread {
    /// Starts the thread, if the rank needs one.
    pub(crate) fn start(resources: &Arc<DeviceResources>) -> Option<Self> {
        let doorbell = resources.registry.doorbell?;
        let is_stopped = Arc::new(AtomicBool::new(false));
        let mut server = Server {
            may_map: !resources.local_peers.values().any(|peer| peer.is_in_process),
            resources: resources.clone(),
            mapped: BTreeMap::new(),
            to_unmap: Vec::new(),
            to_free: Vec::new(),
        };
        let own = Self { doorbell, is_stopped: is_stopped.clone() };
        let serve = move || {
            loop {
                let rings = doorbell.rings();
                if is_stopped.load(SeqCst) {
                    return server.stop();
                }
                doorbell.wait(rings, server.serve());
            }
        };
        resources.has_mapping_thread.store(true, SeqCst);
        let started = thread::Builder::new().name("oxccl-mapping".into()).spawn(serve);
        if let Err(e) = started {
            resources.has_mapping_thread.store(false, SeqCst);
            oxccl_log::warn!(None, "no buffer will be read in place, for lack of a thread: {e}");
            return None;
        }
        Some(own)
    }
}

impl Drop for MappingThread {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        self.doorbell.ring();
    }
}

impl Server {
    /// Does all that is due, and returns how soon more may be due with no ring.
    fn serve(&mut self) -> Option<Duration> {
        let resources = self.resources.clone();
        let mut owes_answer = false;
        for (rank, peer) in resources.registry.remote_peers() {
            match peer.request() {
                Some(Request { id, handle: Some(handle) }) => {
                    peer.reply(self.map(rank, id, handle))
                }
                Some(Request { id, handle: None }) => {
                    self.to_unmap.extend(self.mapped.remove(&(rank, id)));
                    // The peer may free its buffer as soon as it has the answer.
                    if deferred_free::try_drop(&mut self.to_unmap) {
                        peer.reply(0);
                    } else {
                        owes_answer = true;
                    }
                }
                None => {}
            }
        }
        resources.release_finished_buffers();
        let (owners, has_buffers) = resources.registry.advance();
        self.to_free.extend(owners);
        let must_retry = !deferred_free::try_drop(&mut self.to_free) || owes_answer;
        if must_retry { Some(RETRY_INTERVAL) } else { has_buffers.then_some(INTERVAL) }
    }

    /// Returns this rank's address of the buffer, or 0.
    fn map(&mut self, rank: usize, id: u64, handle: Handle) -> u64 {
        if !self.may_map {
            return 0;
        }
        let (vendor, number) = lock(&self.resources.memory).device();
        match vendor.map(number, &handle).into_result() {
            Ok(mapped) => self.mapped.entry((rank, id)).insert_entry(mapped).get().address(),
            Err(why) => {
                oxccl_log::info!(P2P, None, "a buffer of rank {rank} will be copied: {why}");
                0
            }
        }
    }

    /// Leaves all that remains to be dropped with the communicator's other memory.
    fn stop(self) {
        lock(&self.resources.memory).mapped.extend(self.mapped.into_values().chain(self.to_unmap));
        deferred_free::free_later(self.to_free);
        self.resources.has_mapping_thread.store(false, SeqCst);
    }
}
