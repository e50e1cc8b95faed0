//! Sends the same bytes to several peers on this host, from one copy in the sender's pool.

use oxccl_abi::BUFFERED_BYTES;

use super::{ShmLink, payload_kind};
use crate::{
    Completion, LinkError, LinkResources, Outgoing, RawBuf, frame::fit_granules, pool::Multicast,
};

impl ShmLink {
    /// As [`Link::send`](crate::Link::send), for bytes that other peers on this host get too. The
    /// first link to send them copies them to the pool, and every link's frame points there.
    ///
    /// # Safety
    /// As for [`Link::send`](crate::Link::send).
    #[inline(never)]
    pub unsafe fn send_multicast(
        &mut self,
        resources: &mut LinkResources,
        outgoing: &Outgoing,
        multicast: Multicast,
        completion: &mut Completion,
    ) -> Result<Option<usize>, LinkError> {
        let Outgoing { bytes, granule, .. } = *outgoing;
        if !self.has_room(resources)
            || !self.may_hold(resources, self.slices_for(resources, bytes.size()))
        {
            return Ok(None);
        }
        let mut staged = resources.pool.claim(multicast);
        if staged.is_none() && bytes.size() > BUFFERED_BYTES {
            // The readers can all map a shared buffer, which needs no copy at all.
            if let Some(len) = self.send_zero_copy(resources, outgoing)? {
                completion.peer_consumed = self.ring.sent();
                return Ok(Some(len));
            }
            if let Some(room) = self.stage(resources, multicast, bytes.size(), granule) {
                let tuner = &mut self.sender.pool_tuner;
                // SAFETY: the room was just reserved, and the caller guarantees a valid source.
                unsafe { resources.copy(room, bytes.first(room.size()), false, tuner) };
                staged = resources.pool.claim(multicast);
            }
        }
        let Some((run, len)) = staged else {
            // SAFETY: the caller's guarantee is the same.
            return unsafe { self.send(resources, outgoing, completion) };
        };
        self.write_descriptor::<usize>(run.first.into());
        self.traffic.staged += len as u64;
        self.traffic.multicast += len as u64;
        Ok(Some(self.publish(resources, outgoing, payload_kind::POOL, len, Some(run))))
    }

    /// Reserves room in the pool for as many of a multicast's next `len` bytes as fit. The caller
    /// must fill the room before any link sends those bytes.
    pub fn stage(
        &self,
        resources: &mut LinkResources,
        multicast: Multicast,
        len: usize,
        granule: usize,
    ) -> Option<RawBuf> {
        let slices = self.mine.has_pool().then(|| self.slices_for(resources, len))?;
        let run = self.take_run(resources, slices, None)?;
        let room = self.mine.run(run);
        let len = fit_granules(len, room.size(), granule);
        resources.pool.stage(multicast, run, len);
        Some(room.first(len))
    }
}
