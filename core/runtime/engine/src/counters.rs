//! Totals for operators: a rank's calls, and what it has seen of each peer. They only ever rise.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use oxccl_abi::Collective;
use oxccl_link::LinkEvent;
use serde::{Deserialize, Serialize};

/// The kinds of call are the collectives, by their codes, and then these.
const SEND: usize = Collective::ALL.len();
const RECEIVE: usize = SEND + 1;
/// Collectives that a GPU finished before the host saw which they were.
const UNSEEN: usize = SEND + 2;
const KINDS: usize = SEND + 3;

/// A rank's totals over all its communicators, past ones included.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Each kind of call that the rank has begun.
    pub calls: Vec<CallCounter>,
    /// Each peer for which some counter is above zero.
    pub peers: Vec<PeerCounter>,
}

/// The calls of one kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallCounter {
    /// The name of a collective, or `send`, `recv` or `unseen`.
    pub call: String,
    /// How many have begun.
    pub count: u64,
    /// The sum of their sizes. A call's size is that of the larger of its input and output.
    pub bytes: u64,
}

/// What a rank has seen of one peer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerCounter {
    /// The peer's rank in the job.
    pub peer: usize,
    /// How long calls have waited for the peer with nothing else to do.
    pub waited_seconds: f64,
    /// How many times a link to the peer has failed and resumed on the same paths.
    pub resumptions: u64,
    /// How many times a link has given up a path and gone on over others.
    pub failovers: u64,
    /// How many times a link has taken back a path that it had given up.
    pub returns: u64,
}

impl PeerCounter {
    pub(crate) fn new(peer: usize) -> Self {
        Self { peer, ..Self::default() }
    }

    pub(crate) fn add_wait(&mut self, wait: Duration) {
        self.waited_seconds += wait.as_secs_f64();
    }

    pub(crate) fn count(&mut self, event: LinkEvent) {
        *match event {
            LinkEvent::Resumed => &mut self.resumptions,
            LinkEvent::FailedOver => &mut self.failovers,
            LinkEvent::Returned => &mut self.returns,
        } += 1;
    }
}

/// The count and the bytes of each kind of call. One thread at a time adds, and any may read.
#[derive(Debug, Default)]
pub(crate) struct CallCounts([[AtomicU64; 2]; KINDS]);

impl CallCounts {
    /// A load and a store cost a small call less than an atomic addition would.
    #[inline]
    fn add(&self, kind: usize, amounts: [u64; 2]) {
        for (total, amount) in self.0[kind.min(UNSEEN)].iter().zip(amounts) {
            total.store(total.load(Relaxed).wrapping_add(amount), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn add_collective(&self, collective: Collective, bytes: u64) {
        self.add(collective.code().into(), [1, bytes]);
    }

    #[inline]
    pub(crate) fn add_transfer(&self, sends: bool, bytes: usize) {
        self.add(if sends { SEND } else { RECEIVE }, [1, bytes as u64]);
    }

    pub(crate) fn add_unseen(&self, count: u64) {
        self.add(UNSEEN, [count, 0]);
    }

    pub(crate) fn add_all(&self, other: &Self) {
        for (kind, amounts) in other.0.iter().enumerate() {
            self.add(kind, amounts.each_ref().map(|amount| amount.load(Relaxed)));
        }
    }

    /// The kinds that have been called.
    pub(crate) fn report(&self) -> Vec<CallCounter> {
        let collectives = (0..SEND).map(|code| Collective::from_code(code as u8).name());
        let counter = |(name, [count, bytes]): (&str, &[AtomicU64; 2])| CallCounter {
            call: name.into(),
            count: count.load(Relaxed),
            bytes: bytes.load(Relaxed),
        };
        let all = collectives.chain(["send", "recv", "unseen"]).zip(&self.0).map(counter);
        all.filter(|counter| counter.count > 0).collect()
    }
}
