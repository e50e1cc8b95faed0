//! Registrations, and the pinned memory regions behind them.
//!
//! A registration is pinned when the adapter first needs it, with only the access that this use
//! needs. Nothing stays pinned after its last registration ends, so a region cannot outlive its
//! memory and be mistaken for a new buffer at the same address.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use oxccl_sdk::{Error, MemoryKind, NetBuffer, Result, lock};

use crate::queues::{Access, MemoryRange, MemoryRegion, Queues};

/// The regions of one adapter, so that a buffer that is used with many peers is pinned once.
///
/// Only registrations of exactly the same range share a region. Sharing a larger region would keep
/// it pinned after the rest of its memory had been freed.
#[derive(Default)]
pub(crate) struct RegionCache(Mutex<HashMap<(usize, usize, Access), Weak<MemoryRegion>>>);

impl RegionCache {
    pub(crate) fn get_or_pin(
        &self,
        memory: &MemoryRange,
        access: Access,
        pin: impl FnOnce() -> Result<MemoryRegion>,
    ) -> Result<Arc<MemoryRegion>> {
        let mut regions = lock(&self.0);
        let key = |access| (memory.address, memory.size, access);
        let live = |access| regions.get(&key(access))?.upgrade();
        if let Some(region) = live(Access::Target).or_else(|| live(access)) {
            return Ok(region);
        }
        let region = Arc::new(pin()?);
        if regions.len() == regions.capacity() {
            regions.retain(|_, region| region.strong_count() > 0);
        }
        regions.insert(key(access), Arc::downgrade(&region));
        Ok(region)
    }
}

/// How long memory that could not be pinned is copied before pinning is tried again. A limit on
/// locked memory may have been reached only briefly.
const RETRY_AFTER: Duration = Duration::from_secs(1);

struct Registration {
    memory: MemoryRange,
    region: Option<Arc<MemoryRegion>>,
    /// The access for which the memory last could not be pinned, and when.
    refused: Option<(Access, Instant)>,
}

impl Registration {
    fn region(&mut self, queues: &impl Queues, access: Access) -> Result<Arc<MemoryRegion>> {
        match &self.region {
            Some(region) if region.access >= access => Ok(region.clone()),
            _ => Ok(self.region.insert(queues.pin(&self.memory, access)?).clone()),
        }
    }
}

/// The registrations of one connection, by key.
#[derive(Default)]
pub(crate) struct Registrations {
    entries: HashMap<u64, Registration>,
    latest_key: u64,
}

impl Registrations {
    pub(crate) fn insert(&mut self, memory: MemoryRange) -> u64 {
        self.latest_key += 1;
        self.entries.insert(self.latest_key, Registration { memory, region: None, refused: None });
        self.latest_key
    }

    pub(crate) fn remove(&mut self, key: u64) -> Result<()> {
        let entry = self.entries.remove(&key);
        entry.map(drop).ok_or_else(|| Error::new(format!("there is no registration {key}")))
    }

    fn holding(&mut self, buffer: &NetBuffer) -> Result<&mut Registration> {
        let entry = self.entries.get_mut(&buffer.key).filter(|entry| entry.memory.holds(buffer));
        entry.ok_or_else(|| Error::new("a buffer lies outside its registration"))
    }

    /// The region that holds a posted buffer.
    pub(crate) fn region(
        &mut self,
        queues: &impl Queues,
        buffer: &NetBuffer,
        access: Access,
    ) -> Result<Arc<MemoryRegion>> {
        self.holding(buffer)?.region(queues, access)
    }

    /// As [`Self::region`], but returns `None` for host memory that cannot be pinned, which the
    /// caller must copy.
    pub(crate) fn region_if_pinnable(
        &mut self,
        queues: &impl Queues,
        buffer: &NetBuffer,
        access: Access,
    ) -> Result<Option<Arc<MemoryRegion>>> {
        let entry = self.holding(buffer)?;
        if entry.refused.is_some_and(|(least, at)| least <= access && at.elapsed() < RETRY_AFTER) {
            return Ok(None);
        }
        match entry.region(queues, access) {
            Err(_) if buffer.kind == MemoryKind::HOST => {
                entry.refused = Some((access, Instant::now()));
                Ok(None)
            }
            region => region.map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_the_same_range_shares_a_region_and_only_while_it_is_held() {
        let regions = RegionCache::default();
        let made = Cell::new(0);
        let pin = |address, size, access| {
            let memory = MemoryRange { address, size, kind: MemoryKind::HOST, dma_buf: None };
            let make = || {
                made.set(made.get() + 1);
                Ok(MemoryRegion {
                    access,
                    local_key: made.get(),
                    remote_key: 0,
                    _pin: Box::new(()),
                })
            };
            regions.get_or_pin(&memory, access, make).unwrap()
        };
        let available = [
            pin(4096, 800, Access::Source),
            pin(4096, 800, Access::Source),
            pin(4096, 400, Access::Source),
            pin(4096, 800, Access::Target),
            pin(4096, 800, Access::Source),
        ];
        assert_eq!(available.each_ref().map(|region| region.local_key), [1, 1, 2, 3, 3]);
        drop(available);
        assert_eq!(pin(4096, 800, Access::Source).local_key, 4);
        for address in 0..1000 {
            pin(address, 1, Access::Source);
        }
        assert!(regions.0.lock().unwrap().len() < 100);
    }
}
