//! Lets a peer write a message straight into this rank's shared buffer.
//!
//! A rank that sends a peer the terms of a sum, and expects the sums back, may *grant* that peer
//! the memory where the sums belong. Each frame of the terms then says so, and allows the peer to
//! write the same bytes of the reply. The reply's frames carry no payload.
//!
//! A failed call must return its buffers at once, although the peer may have been stopped in the
//! middle of a write. So the peer announces each write first. If a write does not end soon after
//! the failure, this rank replaces those pages with private copies, and the write lands in the old
//! pages.

use std::{
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use oxccl_abi::Handle;
use rustix::param::page_size;

use super::{ShmLink, ZeroCopyDesc, payload_kind};
use crate::{AlignedBuf, LinkError, LinkResources, MatchInfo, RawBuf, frame::Header};

/// The most bytes in one write, and so the most that a failure may have to copy.
pub const MAX_GRANTED_WRITE: usize = 1 << 20;

/// How long a failed call waits for writes that have begun. A running peer needs about 100 µs.
pub(crate) const WRITE_WAIT: Duration = Duration::from_millis(10);

/// A grant as the peer reads it. Positions count from the start of the reply.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub(super) struct GrantDesc {
    /// The signature of the reply's frames.
    signature: u64,
    start: usize,
    end: usize,
    /// Where the reply's position 0 is.
    memory: ZeroCopyDesc,
}

pub(super) struct Grants {
    /// The grant of the running call: all of the reply's memory, and the part that may be written.
    open: Option<(RawBuf, Range<usize>)>,
    /// Whether this rank has announced a write to the peer, and not committed it.
    is_writing: bool,
    /// What the peer's segment has. A repeated call does not write that again, so the peer finds
    /// those lines in its cache.
    published: GrantDesc,
}

impl Default for Grants {
    fn default() -> Self {
        Self { open: None, is_writing: false, published: GrantDesc::zeroed() }
    }
}

impl Grants {
    /// The `len` bytes at `position` of the reply, which the peer says that it has written.
    pub(super) fn written(&self, position: usize, len: usize) -> Option<RawBuf> {
        self.open.as_ref()?.0.get(position, len)
    }
}

/// The part of a peer's buffer that this rank may write a reply in.
#[derive(Clone, Debug)]
pub struct GrantedMemory {
    /// The positions in the reply that may be written.
    pub positions: Range<usize>,
    /// The reply's memory, up to the last of those.
    pub memory: RawBuf,
}

impl ShmLink {
    /// Grants the peer `reply`, a part of the call's `output`, for the frames that have
    /// `signature`. It does nothing if the peer cannot write there safely.
    ///
    /// # Safety
    /// Nothing else may use the output until [`Self::end_grant`], or until the links are closed.
    pub unsafe fn grant(
        &mut self,
        resources: &mut LinkResources,
        signature: u64,
        reply: RawBuf,
        output: RawBuf,
    ) {
        // A checksum covers a copy. A network's registration would keep pages that were replaced.
        if self.has_checksums || !self.access.map || AlignedBuf::expects_registration() {
            return;
        }
        let Some(p2p) = &resources.transports.p2p else { return };
        let address = reply.start().addr();
        let found = resources.allocations.find(
            resources.transports.allocations,
            &p2p.name,
            address,
            reply.size(),
        );
        let Some(allocation) = found.filter(|allocation| allocation.can_unshare) else {
            return;
        };

        // Only pages that hold nothing but the output can be replaced, since the program's other
        // threads may be writing their neighbours.
        let page_mask = page_size() - 1;
        let first_page = (output.start().addr() + page_mask) & !page_mask;
        let end_of_pages = (output.start().addr() + output.size()) & !page_mask;
        let positions = first_page.saturating_sub(address)
            ..end_of_pages.saturating_sub(address).min(reply.size());
        let memory = ZeroCopyDesc::of(allocation, address);
        let grant = GrantDesc { signature, start: positions.start, end: positions.end, memory };
        if self.grants.published != grant {
            self.grants.published = grant;
            // SAFETY: the peer reads the grant only while it owes a reply, and the last call has
            // received all its replies.
            unsafe { self.outbound.grant().write(grant) };
        }
        self.grants.open = Some((reply, positions));
    }

    /// Whether the running call has granted the peer any memory.
    #[inline]
    pub fn has_grant(&self) -> bool {
        self.grants.open.is_some()
    }

    /// Ends the grant of a call that has received the whole reply.
    pub fn end_grant(&mut self) {
        self.grants.open = None;
    }

    /// Ends the grant of a call that has failed. Afterwards no write of the peer's reaches the
    /// buffer. `deadline` is when to stop waiting for a write that has begun.
    pub(crate) fn revoke_grant(&mut self, resources: &LinkResources, deadline: Instant) {
        let Some((reply, positions)) = self.grants.open.take() else { return };
        self.mine.invalidate_buffers();
        let position = loop {
            match self.inbound.write_flag().position() {
                None => return,
                Some(position) if Instant::now() >= deadline => break position as usize,
                Some(_) => thread::yield_now(),
            }
        };
        let address_of =
            |at: usize| reply.start().addr() + at.min(positions.end).max(positions.start);
        let start = address_of(position) & !(page_size() - 1);
        let end =
            address_of(position.saturating_add(MAX_GRANTED_WRITE)).next_multiple_of(page_size());
        let transports = &resources.transports;
        let p2p = transports.p2p.as_ref().expect("a grant needs peer access");
        transports.allocations.remove_at(start);
        // SAFETY: the pages lie in an allocation of the plugin's, and hold only the failed call's
        // output.
        if let Err(why) = unsafe { p2p.inner.unshare(start, end - start) }.into_result() {
            (transports.warn)(&format!(
                "ending the process, because a stopped peer could still write into the buffer \
                 of a failed call: {why}"
            ));
            std::process::abort();
        }
    }

    /// The memory for the reply whose frames have `signature`, if the frame that is being viewed
    /// grants it. That reply must not be wholly sent.
    pub fn granted_memory(
        &mut self,
        resources: &mut LinkResources,
        signature: u64,
    ) -> Result<Option<GrantedMemory>, LinkError> {
        if !self.is_frame_granting() || !self.has_room(resources) {
            return Ok(None);
        }
        // SAFETY: the peer wrote the grant before it published the frame, and does not write it
        // again until it has the whole reply.
        let grant: GrantDesc = unsafe { self.inbound.grant().read() };
        if grant.signature != signature {
            return Ok(None);
        }
        let ZeroCopyDesc { offset, handle, size } = grant.memory;
        let memory = self.mapping(resources, Handle(handle), size)?.get(offset, grant.end);
        let memory =
            memory.ok_or_else(|| LinkError::new("a grant in shared memory is malformed"))?;
        Ok(Some(GrantedMemory { positions: grant.start..grant.end, memory }))
    }

    /// Announces a write of up to [`MAX_GRANTED_WRITE`] bytes at `position` of the granted memory,
    /// unless the peer has revoked its grant.
    pub fn begin_write(&mut self, position: usize) -> Result<(), LinkError> {
        self.grants.is_writing = true;
        let may_write = self.outbound.write_flag().begin(position as u64, self.theirs.valid_flag());
        may_write.then_some(()).ok_or_else(|| {
            LinkError::new("the receiver aborted the call before its buffer was written")
        })
    }

    /// Withdraws the announcement of a write, if there is one.
    pub(crate) fn end_write(&mut self) {
        if std::mem::take(&mut self.grants.is_writing) {
            self.outbound.write_flag().end();
        }
    }

    /// Tells the peer that the `len` bytes at `position` of its granted memory are written.
    pub fn commit_write(
        &mut self,
        resources: &mut LinkResources,
        match_info: MatchInfo,
        position: usize,
        len: usize,
    ) {
        self.end_write();
        self.traffic.mapped += len as u64;
        self.write_descriptor::<usize>(position);
        let sent = self.ring.sent();
        let header =
            Header::new(resources.communicator, sent, match_info, payload_kind::WRITTEN, len);
        self.publish_header(resources, &header, None);
    }
}
