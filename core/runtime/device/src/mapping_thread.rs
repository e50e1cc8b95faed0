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
    time::{Duration, Instant},
};

use oxccl_abi::{DeviceMemoryBox, Handle};
use oxccl_os::lock;

use crate::{
    deferred_free,
    mailbox::{Doorbell, Request},
    resources::DeviceResources,
};

/// How often the thread looks for buffers whose graphs are gone, and retries a deferred unmapping.
const INTERVAL: Duration = Duration::from_millis(20);

/// How long an answer waits for the chance to unmap. The peer may free its buffer after the answer.
const UNMAP_TIMEOUT: Duration = Duration::from_millis(500);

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
    /// What is to be unmapped or freed as soon as that is safe.
    unwanted: Vec<Box<dyn Send>>,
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
            unwanted: Vec::new(),
        };
        let own = Self { doorbell, is_stopped: is_stopped.clone() };
        let serve = move || {
            loop {
                let rings = doorbell.rings();
                if is_stopped.load(SeqCst) {
                    return server.stop();
                }
                let has_more = server.serve();
                doorbell.wait(rings, has_more.then_some(INTERVAL));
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
    /// Does all that is due, and returns whether more may become due with no ring.
    fn serve(&mut self) -> bool {
        let resources = self.resources.clone();
        for (rank, peer) in resources.registry.remote_peers() {
            match peer.request() {
                Some(Request { id, handle: Some(handle) }) => {
                    peer.reply(self.map(rank, id, handle))
                }
                Some(Request { id, handle: None }) => {
                    self.unmap(rank, id);
                    peer.reply(0);
                }
                None => {}
            }
        }
        resources.release_finished_buffers();
        let (owners, has_buffers) = resources.registry.advance();
        self.unwanted.extend(owners.into_iter().map(|owner| Box::new(owner) as _));
        !deferred_free::try_drop(&mut self.unwanted) || has_buffers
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

    fn unmap(&mut self, rank: usize, id: u64) {
        self.unwanted.extend(self.mapped.remove(&(rank, id)).map(|mapped| Box::new(mapped) as _));
        let start = Instant::now();
        while !deferred_free::try_drop(&mut self.unwanted) && start.elapsed() < UNMAP_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Leaves all that remains to be dropped with the communicator's other memory.
    fn stop(self) {
        lock(&self.resources.memory).mapped.extend(self.mapped.into_values());
        deferred_free::free_later(self.unwanted);
        self.resources.has_mapping_thread.store(false, SeqCst);
    }
}
