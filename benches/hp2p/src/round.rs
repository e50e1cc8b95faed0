//! One rank's part in a round.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use oxccl::{Communicator, Result};

use crate::buffers::{MessageBuffers, PayloadId};
use crate::messenger::Messenger;

/// The round trips that each rank of a pair times.
pub(crate) const PINGS: usize = 8;

/// What a rank measured in a round, and its requests to the other ranks.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Sample {
    pub(crate) peer: u32,
    /// The mean time of an exchange.
    pub(crate) seconds: f32,
    /// One-way latencies of 8 bytes in seconds, as half of a round trip.
    pub(crate) latencies: [f32; PINGS],
    /// The transport's name, padded with zeros.
    pub(crate) transport: [u8; 21],
    pub(crate) wrong_messages: u8,
    pub(crate) wants_report: u8,
    pub(crate) is_out_of_time: u8,
}

impl Sample {
    pub(crate) fn set_transport(&mut self, name: &str) {
        let name = &name[..name.floor_char_boundary(self.transport.len())];
        self.transport[..name.len()].copy_from_slice(name.as_bytes());
    }
}

/// Runs one round with `peer`. A rank that is its own peer only takes part in the barriers.
pub(crate) fn measure(
    ranks: &Communicator,
    messenger: &dyn Messenger,
    buffers: &mut MessageBuffers,
    round: u64,
    peer: usize,
    messages: u64,
) -> Result<Sample> {
    let mut sample = Sample { peer: peer as u32, ..Sample::zeroed() };
    if peer == ranks.rank() {
        ranks.barrier()?;
        ranks.barrier()?;
        return Ok(sample);
    }
    let own = |is_timed| PayloadId { round, sender: ranks.rank(), is_timed };
    let theirs = |is_timed| PayloadId { round, sender: peer, is_timed };

    // Warm-up: the first exchange connects the link, or wakes it.
    buffers.fill(messenger, own(false))?;
    buffers.exchange(messenger, peer)?;
    sample.wrong_messages += u8::from(!buffers.holds(messenger, theirs(false))?);
    buffers.fill(messenger, own(true))?;

    // Bandwidth: all pairs exchange large messages at the same time.
    ranks.barrier()?;
    let start = Instant::now();
    (0..messages).try_for_each(|_| buffers.exchange(messenger, peer))?;
    sample.seconds = seconds(start.elapsed()) / messages as f32;
    ranks.barrier()?;

    // Latency: the network is now quiet. Each rank of the pair times round trips in turn.
    for sends_first in [ranks.rank() < peer, ranks.rank() > peer] {
        for (trip, word) in own(true).words().take(PINGS + 1).enumerate() {
            if sends_first {
                let (back, elapsed) = messenger.ping(word, peer)?;
                // The first trip also waits for the peer to be ready, so the second replaces it.
                sample.latencies[trip.saturating_sub(1)] = seconds(elapsed) / 2.0;
                sample.wrong_messages += u8::from(back != word);
            } else {
                messenger.echo(peer)?;
            }
        }
    }
    sample.wrong_messages += u8::from(!buffers.holds(messenger, theirs(true))?);
    sample.set_transport(&messenger.transport(peer).unwrap_or_default());
    Ok(sample)
}

/// Never returns 0, even with a coarse clock, because a bandwidth is divided by the result.
fn seconds(time: Duration) -> f32 {
    time.as_secs_f32().max(1e-9)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::Hp2pOptions;

    /// What rank 0 makes of round 1, when rank 1 sends the payloads of round `theirs`.
    fn sample(theirs: u64) -> Sample {
        let ranks = oxccl::Config::new().threads(2).unwrap();
        let run_rounds = |rank: usize, round| {
            let mut buffers = MessageBuffers::new(&Hp2pOptions::default().settings).unwrap();
            measure(&ranks[rank], &ranks[rank], &mut buffers, round, 1 - rank, 2).unwrap()
        };
        thread::scope(|scope| {
            scope.spawn(|| run_rounds(1, theirs));
            run_rounds(0, 1)
        })
    }

    #[test]
    fn both_the_first_message_and_the_last_are_checked() {
        assert_eq!([1, 0].map(|theirs| sample(theirs).wrong_messages), [0, 2]);
    }
}
