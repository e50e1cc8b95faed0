//! Carries engines' control messages over the job's control connections.

use std::sync::Arc;

use oxccl_bootstrap::{ControlChannel, EarlyResponder, Event, EventHandler, Gone, Job};
use oxccl_engine::CommRegistry;
use oxccl_link::{LinkEvent, OobChannel, OobEvent};

use crate::RankList;

/// Sends the control messages of one engine, translating its ranks to ranks of the job.
pub(crate) struct JobOob {
    pub(crate) channel: Arc<ControlChannel>,
    pub(crate) job: Job,
    pub(crate) ranks: Arc<[u32]>,
    pub(crate) recorders: Arc<CommRegistry>,
}

impl OobChannel for JobOob {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        self.channel.send(self.ranks[to], bytes);
    }

    fn send_once(&self, to: usize, bytes: Vec<u8>) {
        self.channel.send_once(self.ranks[to], bytes);
    }

    fn announce(&self, bytes: Vec<u8>) {
        self.channel.announce(bytes);
    }

    fn name(&self, rank: usize) -> String {
        let in_job = self.ranks[rank] as usize;
        let host = &self.job.ranks()[in_job].host_name;
        if in_job == rank {
            format!("rank {rank} on {host}")
        } else {
            format!("rank {rank} (rank {in_job} of the job) on {host}")
        }
    }

    fn job_rank(&self, rank: usize) -> usize {
        self.ranks[rank] as usize
    }

    fn has_closed(&self, communicator: u64) -> bool {
        self.job.has_closed(communicator)
    }

    fn count(&self, peer: usize, event: LinkEvent) {
        self.recorders.count(self.ranks[peer] as usize, event);
    }
}

/// Forwards a control channel's events to an engine or to the shared links, on the bootstrap
/// thread.
pub(crate) struct EventForwarder<F> {
    /// Takes an event, and returns any reply.
    pub(crate) deliver: F,
    pub(crate) list: Arc<RankList>,
}

impl<F: Fn(OobEvent) -> Option<Vec<u8>> + Send + Sync + 'static> EventHandler
    for EventForwarder<F>
{
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        (self.deliver)(match event {
            Event::Message { from, bytes } => {
                OobEvent::Message { from: self.list.position(from)?, bytes }
            }
            Event::Announcement { bytes, .. } => OobEvent::Announcement(bytes),
            Event::Gone { rank, why } => {
                let death = if let Gone::Died(how) = why { Some(how) } else { None };
                OobEvent::Gone { rank: self.list.position(rank)?, death }
            }
        })
    }
}

/// Answers peers that wait for this rank in a communicator that it has not made yet.
pub(crate) struct NotYetMade(pub(crate) Arc<CommRegistry>);

impl EarlyResponder for NotYetMade {
    fn respond(
        &self,
        channel: u64,
        bytes: &[u8],
        has_closed: &dyn Fn(u64) -> bool,
    ) -> Option<Vec<u8>> {
        self.0.reply_early(channel, bytes, has_closed)
    }
}
