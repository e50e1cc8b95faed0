//! A communicator, as tuners and profilers see it.

use abi_stable::{StableAbi, std_types::RSlice};

/// One rank's communicator.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct CommunicatorInfo<'a> {
    /// Identifies the communicator in its job. It is the same on all of its ranks.
    pub id: u64,
    /// Like `id`, but also differs from job to job. It is not secret.
    pub hash: u64,
    /// This rank, in the communicator.
    pub rank: usize,
    job_ranks: RSlice<'a, u32>,
    hosts: RSlice<'a, u32>,
}

impl<'a> CommunicatorInfo<'a> {
    /// A communicator whose ranks are these `job_ranks`, on these `hosts`.
    pub fn new(id: u64, hash: u64, rank: usize, job_ranks: &'a [u32], hosts: &'a [u32]) -> Self {
        Self { id, hash, rank, job_ranks: job_ranks.into(), hosts: hosts.into() }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.job_ranks.len()
    }

    /// Each rank's rank in the job.
    pub fn job_ranks(&self) -> &'a [u32] {
        self.job_ranks.as_slice()
    }

    /// Each rank's host, numbered from 0 in order of first appearance.
    pub fn hosts(&self) -> &'a [u32] {
        self.hosts.as_slice()
    }

    /// The number of hosts.
    pub fn host_count(&self) -> usize {
        self.hosts.iter().max().map_or(0, |&last| last as usize + 1)
    }
}
