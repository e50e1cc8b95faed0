//! The handshake by which two ranks on one host come to share memory, for links and for devices.
//!
//! The owner creates a region, writes a token in its first word, and sends a [`RegionHandle`]. The
//! peer attaches the region and looks for the token. Only holders of the job's key can compute a
//! token. So a handle that opens some other memory, as a handle from another container may, is
//! detected.

use std::{
    fmt,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

use oxccl_abi::{Handle, Outcome, RegionBox};
use oxccl_os::{Limit, check_file_size, check_memory};
use serde::{Deserialize, Serialize};

use crate::{CommInfo, Exhausted, memory::check_mapping};

/// What a region is for. A rank's regions have different tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionKind {
    /// The rings and the slice pool of the rank's links.
    Segment,
    /// A word by which a peer finds out whether it can map and read the rank's buffers.
    AccessProbe,
    /// The flags and slots of the FIFOs of the rank's device.
    DeviceFifos,
    /// A word by which the ranks of a host find out at start-up whether they can share memory.
    StartUpProbe,
}

impl RegionKind {
    fn name(self) -> &'static str {
        match self {
            Self::Segment | Self::StartUpProbe => "shared memory",
            Self::AccessProbe => "peer access",
            Self::DeviceFifos => "memory that devices share",
        }
    }

    /// The value by which such a region is known to be that of `owner`, in this communicator.
    pub fn token(self, comm: &CommInfo, owner: usize) -> u64 {
        let proof = comm.proof(&[owner as u64, self as u64]);
        bytemuck::pod_read_unaligned(&proof.as_bytes()[..RegionHandle::TOKEN_BYTES])
    }
}

/// What a peer needs to attach a region.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegionHandle {
    pub(crate) plugin: String,
    /// Whether the plugin's `Shm` made the region, and not its `P2p`.
    pub(crate) is_from_shm: bool,
    handle: Vec<u8>,
}

impl RegionHandle {
    /// The bytes at the start of a region that hold its token.
    pub const TOKEN_BYTES: usize = size_of::<u64>();

    /// A new region of `size` bytes and its handle, unless no plugin can make a region.
    pub fn create(
        comm: &CommInfo,
        kind: RegionKind,
        size: usize,
    ) -> Result<Option<(RegionBox, Self)>, Exhausted> {
        let transports = &comm.transports;
        let shm = transports.shm.as_ref().filter(|_| kind != RegionKind::AccessProbe);
        let (plugin, answer) = match (shm, &transports.p2p) {
            (Some(shm), _) => (&shm.name, shm.inner.create(size)),
            (None, Some(p2p)) => (&p2p.name, p2p.inner.allocate(size)),
            (None, None) => return Ok(None),
        };
        let check = || check_file_size(size).and_then(|()| check_mapping(size));
        let created = within_limits(answer, size, check).map_err(|limit| Exhausted {
            action: format!("make {size} bytes of shared memory"),
            limit,
        })?;
        let region = match kind {
            // Without these the job is much slower, so the user is warned.
            RegionKind::Segment | RegionKind::DeviceFifos => created
                .inspect_err(|why| (transports.warn)(&format!("{why}; using the network instead")))
                .ok(),
            RegionKind::AccessProbe | RegionKind::StartUpProbe => {
                ok_or_log(comm, kind.name(), created)
            }
        };
        Ok(region.map(|region| {
            token_word(&region).store(kind.token(comm, comm.rank), Release);
            let handle = region.handle().0.to_vec();
            (region, Self { plugin: plugin.clone(), is_from_shm: shm.is_some(), handle })
        }))
    }

    /// Attaches `owner`'s region of `size` bytes, if this rank has the plugin that made it and
    /// really shares it.
    pub fn attach(
        &self,
        comm: &CommInfo,
        kind: RegionKind,
        owner: usize,
        size: usize,
    ) -> Result<Option<RegionBox>, Exhausted> {
        Ok(ok_or_log(comm, kind.name(), self.attach_or_explain(comm, kind, owner, size)?))
    }

    /// As [`Self::attach`], and says why this rank does not share the region.
    pub fn attach_or_explain(
        &self,
        comm: &CommInfo,
        kind: RegionKind,
        owner: usize,
        size: usize,
    ) -> Result<Result<RegionBox, String>, Exhausted> {
        let Some(handle) = handle_from(&self.handle) else {
            return Ok(Err(format!("rank {owner}'s handle is malformed")));
        };
        let answer = match (self.is_from_shm, &comm.transports.shm, &comm.transports.p2p) {
            (true, Some(shm), _) if shm.name == self.plugin => shm.inner.attach(&handle),
            (false, _, Some(p2p)) if p2p.name == self.plugin => p2p.inner.map(&handle),
            _ => return Ok(Err(format!("this rank does not use the plugin {}", self.plugin))),
        };
        let attached = within_limits(answer, size, || check_mapping(size)).map_err(|limit| {
            Exhausted { action: format!("map {size} bytes of a peer's shared memory"), limit }
        })?;
        Ok(attached.and_then(|region| {
            if token_word(&region).load(Acquire) != kind.token(comm, owner) {
                return Err(format!("the memory that was mapped is not rank {owner}'s"));
            }
            Ok(region)
        }))
    }
}

/// A plugin's handle from the bytes that a peer sent, if they have its length.
pub fn handle_from(bytes: &[u8]) -> Option<Handle> {
    bytes.try_into().ok().map(Handle)
}

/// The result of a step that the ranks can do without. If it failed, the log says why they lack
/// `what`.
pub fn ok_or_log<T>(
    comm: &CommInfo,
    what: &str,
    result: Result<T, impl fmt::Display>,
) -> Option<T> {
    let log =
        |why: &_| oxccl_log::info!(INIT | SHM | P2P, comm.rank, "doing without {what}: {why}");
    result.inspect_err(log).ok()
}

/// A plugin's answer to a request for `size` bytes, unless this rank is at a limit. After an error,
/// `check` asks the system whether a limit was the cause.
fn within_limits(
    answer: Outcome<RegionBox>,
    size: usize,
    check: impl FnOnce() -> Result<(), Limit>,
) -> Result<Result<RegionBox, String>, Limit> {
    let region = match answer.into_result() {
        Ok(region) => region,
        Err(why) => return check().map(|()| Err(why.into())),
    };
    check_memory(0)?;
    let has_room = region.size() >= size.max(RegionHandle::TOKEN_BYTES);
    if !(has_room && region.address().cast::<AtomicU64>().is_aligned()) {
        return Ok(Err("a region of shared memory is too small or misaligned".into()));
    }
    Ok(Ok(region))
}

/// The first word of a region that [`within_limits`] has passed.
fn token_word(region: &RegionBox) -> &AtomicU64 {
    // SAFETY: the region has an aligned first word, which every rank uses only as an atomic.
    unsafe { AtomicU64::from_ptr(region.address().cast()) }
}
