//! Finds, at `MPI_Finalize`, the mismatches that no call could notice.
//!
//! A rank notices a mismatch when it receives or waits. If each rank thinks that it is a
//! broadcast's root, none does either, and the mistake shows only in a later call on that
//! communicator. For the case that there is no later call, each rank logs its calls, and the ranks
//! compare their logs.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    hash::{DefaultHasher, Hash, Hasher},
};

use bytemuck::{Pod, Zeroable};

use crate::{
    label,
    library::{Library, Raised, check, output},
};

/// A summary of the calls that a rank has made on one backing.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub(crate) struct CallLog {
    pub(crate) calls: u64,
    /// A hash of each call's `last` word.
    pub(crate) hash: u64,
    /// The latest call's label code, and its root above that.
    last: u64,
}

impl CallLog {
    #[inline(always)]
    pub(crate) fn record(&mut self, code: u16, root: usize) {
        self.calls += 1;
        self.last = u64::from(code) | (root as u64) << u16::BITS;
        self.hash = (self.hash.rotate_left(29) ^ self.last).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn describe(&self) -> String {
        match label::function(self.last as u16) {
            Some(function) if function.collective().is_rooted() => {
                let (name, root) = (function.name(), self.last >> u16::BITS);
                format!("last made call {}, {name} with root {root}", self.calls)
            }
            Some(function) => format!("last made call {}, {}", self.calls, function.name()),
            None => "made no call".into(),
        }
    }
}

/// One rank's log of one backing.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Entry {
    /// The same on all the backing's ranks.
    backing: u64,
    /// This rank's place in the backing. A size of 0 marks an entry that is only padding.
    rank: u64,
    size: u64,
    log: CallLog,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Entry {
    pub(crate) fn new(ranks: &[usize], key: u64, rank: usize, log: CallLog) -> Self {
        Self { backing: hash((ranks, key)), rank: rank as u64, size: ranks.len() as u64, log }
    }

    /// A number that cancels with the other ranks' under exclusive or, if all have the same log.
    /// Each rank hashes its log once with its own rank, and once with the next rank round the ring.
    pub(crate) fn digest(&self) -> u64 {
        let with = |rank: u64| hash((self.backing, self.log, rank % self.size));
        with(self.rank) ^ with(self.rank + 1)
    }
}

/// All that a rank has logged.
#[derive(Default)]
pub(crate) struct Logs {
    /// The entries of the backings that the rank still has.
    pub(crate) entries: Vec<Entry>,
    /// The digests of the backings that it has dropped.
    pub(crate) dropped_digest: u64,
    /// Whether a call has failed, after which logs may rightly differ.
    pub(crate) has_failed: bool,
}

impl Logs {
    /// Says how the ranks' logs differ, if they do. This is a collective call of the MPI library on
    /// `MPI_COMM_WORLD`.
    pub(crate) fn compare(mut self, mpi: &Library) -> Result<Option<String>, Raised> {
        // Compare digests, which is all that a correct job needs.
        let digest =
            self.entries.iter().fold(self.dropped_digest, |all, entry| all ^ entry.digest());
        let state = [self.has_failed.into(), self.entries.len() as i64];
        // SAFETY: `MPI_COMM_WORLD` is an intra-communicator.
        let ([digest], [has_failed, most]) =
            unsafe { (mpi.xor(mpi.world, [digest as i64])?, mpi.greatest(mpi.world, state)?) };
        if digest == 0 || has_failed != 0 {
            return Ok(None);
        }

        // Gather every rank's entries.
        self.entries.resize(most as usize, Entry::default());
        let bytes = size_of_val(self.entries.as_slice()) as c_int;
        // SAFETY: each rank sends `most` entries, and `all` has room for every rank's.
        let all = unsafe {
            let ranks = output(|size| (mpi.Comm_size)(mpi.world, size))? as usize;
            let mut all = vec![Entry::default(); ranks * self.entries.len()];
            let (from, to) = (self.entries.as_ptr().cast(), all.as_mut_ptr().cast());
            check((mpi.Allgather)(from, bytes, mpi.byte, to, bytes, mpi.byte, mpi.world))?;
            all
        };

        // Name the first two ranks that differ in one backing.
        let mut first_seen = BTreeMap::new();
        for (world_rank, entries) in all.chunks(self.entries.len()).enumerate() {
            for entry in entries.iter().filter(|entry| entry.size > 0) {
                let (first, log) =
                    *first_seen.entry(entry.backing).or_insert((world_rank, entry.log));
                if log != entry.log {
                    return Ok(Some(format!(
                        "the calls on a communicator differ between ranks {first} and {world_rank} \
                         of MPI_COMM_WORLD: rank {first} {}, and rank {world_rank} {}",
                        log.describe(),
                        entry.log.describe()
                    )));
                }
            }
        }
        Ok(Some("ranks made different calls on a communicator that has since been freed".into()))
    }
}
