//! The communicators for which tuners and profilers are opened.

use std::fmt;

use oxccl_abi::CommunicatorInfo;
use oxccl_verify::SampleCall;

pub(crate) struct TestCommunicator {
    id: u64,
    job_ranks: Vec<u32>,
    pub(crate) hosts: Vec<u32>,
}

impl TestCommunicator {
    /// Small and large communicators, on one host and on several. The first is a whole job, and the
    /// others are parts of a larger job.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        type Placement = fn(u32) -> u32;
        let shapes: [(u32, Placement); 6] = [
            (4, |_| 0),
            (1, |_| 0),
            (2, |rank| rank),
            (7, SampleCall::irregular_host),
            (64, |rank| rank / 8),
            (1024, |rank| rank / 8),
        ];
        shapes.into_iter().zip(0..).map(|((size, host_of), index)| Self {
            id: index.into(),
            job_ranks: (0..size).map(|rank| rank * (index + 1) + index).collect(),
            hosts: (0..size).map(host_of).collect(),
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.hosts.len()
    }

    /// The communicator as `rank` has it.
    pub(crate) fn info(&self, rank: usize) -> CommunicatorInfo<'_> {
        CommunicatorInfo::new(self.id, !self.id, rank, &self.job_ranks, &self.hosts)
    }
}

impl fmt::Display for TestCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ranks on {} hosts", self.size(), self.info(0).host_count())
    }
}
