//! The queries with which a program learns whether it can use NCCL's device-side API.
//!
//! oxccl has none, so no kernel can load from or store to a peer: each rank is alone in its LSA
//! (load/store accessible) team.

use std::{
    ffi::c_int,
    ptr::{self, NonNull},
};

use crate::{
    handle::CommHandle,
    result::{ApiError, Result, ResultCode, catch_panic, exported, non_null},
    versioned::{API_MAGIC, StructHeader},
};

/// What follows the header in `ncclCommProperties_t`, up to the last field that is not zero. It has
/// no implicit padding.
#[repr(C)]
#[derive(Default)]
struct Properties {
    rank: c_int,
    size: c_int,
    device: c_int,
    nvml_device: c_int,
    _device_api_and_multimem: [u8; 4],
    _gin_type: c_int,
    lsa_teams: c_int,
    _host_rma: [u8; 4],
    _railed_gin_type: c_int,
    _padding: [u8; 4],
    hash: u64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommQueryProperties(
    comm: CommHandle,
    properties: Option<NonNull<StructHeader>>,
) -> ResultCode {
    exported("ncclCommQueryProperties", || {
        let comm = comm.get()?;
        let backends = comm.backends()?;
        let start = non_null("props", properties)?;
        // SAFETY: `nccl.h` requires `props` to be initialised, so it starts with a header.
        let header = unsafe { start.read() };
        let room = header.size.checked_sub(size_of::<StructHeader>());
        let room = room.filter(|_| header.magic == API_MAGIC).ok_or_else(|| {
            ApiError::usage("props was not initialised with NCCL_COMM_PROPERTIES_INITIALIZER")
        })?;
        let world = &backends.world;
        let own = Properties {
            rank: world.rank() as c_int,
            size: world.size() as c_int,
            device: backends.gpu_number(),
            nvml_device: -1,
            lsa_teams: world.size() as c_int,
            hash: world.hash(),
            ..Properties::default()
        };
        // Zero means "not supported" in every other field, and a program that was built against an
        // older header has fewer fields.
        // SAFETY: the header says that `room` bytes follow it.
        unsafe {
            let fields = start.add(1).cast::<u8>().as_ptr();
            fields.write_bytes(0, room);
            fields.copy_from(ptr::from_ref(&own).cast(), room.min(size_of::<Properties>()));
        }
        Ok(())
    })
}

/// `ncclTeam_t`: `size` ranks that are `stride` apart, of which this rank is number `rank`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

impl Team {
    const ALONE: Self = Self { size: 1, rank: 0, stride: 1 };

    fn world(comm: CommHandle) -> Result<Self> {
        let comm = comm.get()?;
        let world = &comm.backends()?.world;
        Ok(Self { size: world.size() as c_int, rank: world.rank() as c_int, stride: 1 })
    }

    fn lsa(comm: CommHandle) -> Result<Self> {
        Self::world(comm).map(|_| Self::ALONE)
    }

    /// The number in `other` of this team's `rank`.
    fn translate(self, rank: c_int, other: Self) -> Result<c_int> {
        let offset = (i64::from(rank) - i64::from(self.rank)) * i64::from(self.stride);
        let found = c_int::try_from(i64::from(other.rank) + offset).ok();
        found.filter(|found| (0..other.size).contains(found)).ok_or_else(|| {
            ApiError::argument(format!("rank {rank} of the team is not in the other team"))
        })
    }
}

/// Runs the body of an exported `function` that has no result code, and returns `otherwise` if it
/// fails.
fn exported_value<T>(function: &str, otherwise: T, body: impl FnOnce() -> Result<T>) -> T {
    catch_panic(body).inspect_err(|error| _ = error.report(function)).unwrap_or(otherwise)
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamWorld(comm: CommHandle) -> Team {
    exported_value("ncclTeamWorld", Team::default(), || Team::world(comm))
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamLsa(comm: CommHandle) -> Team {
    exported_value("ncclTeamLsa", Team::default(), || Team::lsa(comm))
}

/// A rail has one rank from each LSA team, and so has every rank.
#[unsafe(no_mangle)]
extern "C" fn ncclTeamRail(comm: CommHandle) -> Team {
    exported_value("ncclTeamRail", Team::default(), || Team::world(comm))
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToWorld(comm: CommHandle, team: Team, rank: c_int) -> c_int {
    exported_value("ncclTeamRankToWorld", -1, || team.translate(rank, Team::world(comm)?))
}

#[unsafe(no_mangle)]
extern "C" fn ncclTeamRankToLsa(comm: CommHandle, team: Team, rank: c_int) -> c_int {
    exported_value("ncclTeamRankToLsa", -1, || team.translate(rank, Team::lsa(comm)?))
}
