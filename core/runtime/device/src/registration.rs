//! The two ways in which a buffer comes to be registered: by the user, or by a graph's capture.

use std::sync::{Arc, Weak};

use oxccl_abi::ExportedBuffer;
use oxccl_os::{Process, lock};

use crate::{call_table::BufferUse, resources::DeviceResources, with_context};

/// Lets a rank's peers read one of its allocations in place. Dropping it waits for up to a second
/// until they have unmapped the allocation, unless a call or a graph still uses that.
pub struct BufferRegistration {
    process: Process,
    resources: Weak<DeviceResources>,
    buffer: ExportedBuffer,
    in_use: Option<BufferUse>,
}

/// The allocation that contains `address`, if peers could read it in place.
fn export(resources: &DeviceResources, address: u64) -> Result<Option<ExportedBuffer>, String> {
    if !resources.registry.has_peers() {
        return Ok(None);
    }
    let (vendor, number) = lock(&resources.memory).device();
    let exported = with_context("register a buffer", vendor.export_buffer(number, address));
    exported.map(Into::into)
}

impl BufferRegistration {
    /// Registers the allocation that contains `address`, if that is possible and of any use.
    pub(crate) fn new(
        resources: &Arc<DeviceResources>,
        address: u64,
    ) -> Result<Option<Self>, String> {
        let Some(buffer) = export(resources, address)? else { return Ok(None) };
        let in_use = Some(resources.registry.add(buffer));
        resources.registry.entries().list(&buffer);
        Ok(Some(Self {
            process: Process::current(),
            resources: Arc::downgrade(resources),
            buffer,
            in_use,
        }))
    }
}

impl Drop for BufferRegistration {
    fn drop(&mut self) {
        // A forked child has no mapping thread, and may have inherited a lock that is held.
        let resources = self.resources.upgrade().filter(|_| self.process.is_current());
        let Some(resources) = resources else { return };
        resources.registry.entries().unlist(&self.buffer);
        self.in_use = None;
        resources.release_finished_buffers();
        resources.registry.await_unmapping();
    }
}

/// Finds the peers' addresses of what one call sends.
pub(crate) struct BufferLookup<'a> {
    resources: &'a DeviceResources,
    /// Whether the call is captured, and its buffers are to be registered.
    registers: bool,
    registered: Vec<ExportedBuffer>,
    /// What keeps the call's buffers registered.
    pub(crate) uses: Vec<BufferUse>,
}

impl<'a> BufferLookup<'a> {
    pub(crate) fn new(resources: &'a DeviceResources, registers: bool) -> Self {
        Self { resources, registers, registered: Vec::new(), uses: Vec::new() }
    }

    /// The address at which `peer` can read `bytes` from `address`, if there is one.
    pub(crate) fn address_for(&mut self, peer: usize, address: u64, bytes: u64) -> Option<u64> {
        let registry = &self.resources.registry;
        let listed = registry.entries().listed_at(address);
        let id = listed.or_else(|| self.registers.then(|| self.register_for_graph(address))?)?;
        registry.entries().address_for(id, peer, address, bytes, &mut self.uses)
    }

    /// Returns the id of the allocation. It is asked of the driver for each call, because another
    /// graph's allocation at this address may have been freed.
    fn register_for_graph(&mut self, address: u64) -> Option<u64> {
        let contains = |it: &&ExportedBuffer| (it.base..it.base + it.size).contains(&address);
        if let Some(buffer) = self.registered.iter().find(contains) {
            return Some(buffer.id);
        }
        // Memory that the graph itself allocates is not known to the driver yet.
        let buffer = export(self.resources, address).ok()??;
        self.uses.push(self.resources.registry.add(buffer));
        self.registered.push(buffer);
        Some(buffer.id)
    }
}
