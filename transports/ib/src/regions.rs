//! Registrations, and the pinned memory behind them.
//!
//! A registration is pinned when the adapter first needs it, with only the access that this use
//! needs, and nothing stays pinned after its last registration ends. So no pin can outlive its
//! memory, and be mistaken for a new buffer at the same address.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use oxccl_sdk::{Error, NetBuffer, Result, lock};

use crate::queues::{Access, Memory, Queues, Region};

/// The regions of one adapter, so that a buffer used with many peers is pinned once.
///
/// Only registrations of the very same range share. One that shared a larger region would keep it
/// pinned after the rest of that memory had been freed.
#[derive(Default)]
pub(crate) struct Pins(Mutex<HashMap<(usize, usize, Access), Weak<Region>>>);

impl Pins {
    pub(crate) fn share(
        &self,
        memory: &Memory,
        access: Access,
        pin: impl FnOnce() -> Result<Region>,
    ) -> Result<Arc<Region>> {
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

/// The registrations of one connection, by key.
#[derive(Default)]
pub(crate) struct Registry {
    entries: HashMap<u64, (Memory, Option<Arc<Region>>)>,
    latest_key: u64,
}

impl Registry {
    pub(crate) fn insert(&mut self, memory: Memory) -> u64 {
        self.latest_key += 1;
        self.entries.insert(self.latest_key, (memory, None));
        self.latest_key
    }

    pub(crate) fn remove(&mut self, key: u64) -> Result<()> {
        let entry = self.entries.remove(&key);
        entry.map(drop).ok_or_else(|| Error::new(format!("there is no registration {key}")))
    }

    /// The region that holds a posted buffer.
    pub(crate) fn region(
        &mut self,
        queues: &impl Queues,
        buffer: &NetBuffer,
        access: Access,
    ) -> Result<Arc<Region>> {
        let entry = self.entries.get_mut(&buffer.key).filter(|entry| entry.0.holds(buffer));
        let (memory, region) =
            entry.ok_or_else(|| Error::new("a buffer lies outside its registration"))?;
        match region {
            Some(region) if region.access >= access => Ok(region.clone()),
            _ => Ok(region.insert(queues.pin(memory, access)?).clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_sdk::MemoryKind;

    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_the_same_range_shares_a_region_and_only_while_it_is_held() {
        let (pins, made) = (Pins::default(), Cell::new(0));
        let pin = |address, size, access| {
            let memory = Memory { address, size, kind: MemoryKind::HOST, dma_buf: None };
            let make = || {
                made.set(made.get() + 1);
                Ok(Region { access, local_key: made.get(), remote_key: 0, _pin: Box::new(()) })
            };
            pins.share(&memory, access, make).unwrap()
        };
        let held = [
            pin(4096, 800, Access::Source),
            pin(4096, 800, Access::Source),
            pin(4096, 400, Access::Source),
            pin(4096, 800, Access::Target),
            pin(4096, 800, Access::Source),
        ];
        assert_eq!(held.each_ref().map(|region| region.local_key), [1, 1, 2, 3, 3]);
        drop(held);
        assert_eq!(pin(4096, 800, Access::Source).local_key, 4);
        for address in 0..1000 {
            pin(address, 1, Access::Source);
        }
        assert!(pins.0.lock().unwrap().len() < 100);
    }
}
