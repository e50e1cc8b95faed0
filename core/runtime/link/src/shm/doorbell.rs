//! Lets a rank sleep until a peer on its host sends to it, or consumes what it sent.
//!
//! The doorbell is a futex in the rank's segment. It is odd while it is armed, and ringing it
//! advances it to the next even number. A sleeper never disarms it, since other threads may be
//! asleep too.

use std::{
    sync::{
        Arc,
        atomic::{
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
    time::Duration,
};

use rustix::thread::futex;

use super::Segment;

impl Segment {
    /// Wakes the owner's threads if any is asleep. No fence comes before this check, so it can miss
    /// a thread that is just arming the doorbell. That thread's first sleep must therefore be
    /// short.
    #[inline]
    pub(crate) fn wake(&self) {
        let value = self.doorbell_word().load(Relaxed);
        if value & 1 != 0 {
            self.ring_doorbell(value);
        }
    }

    #[cold]
    fn ring_doorbell(&self, armed: u32) {
        let word = self.doorbell_word();
        if word.compare_exchange(armed, armed.wrapping_add(1), Relaxed, Relaxed).is_ok() {
            let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

/// A futex that peers in shared memory ring.
pub struct Doorbell(pub(crate) Arc<Segment>);

impl Doorbell {
    /// Asks peers to ring. The links must be polled once more before [`ArmedDoorbell::sleep`].
    pub fn arm(self) -> ArmedDoorbell {
        let value = self.0.doorbell_word().fetch_or(1, Relaxed) | 1;

        // Order the arming before the caller's next poll, so that it sees frames sent until now.
        fence(SeqCst);
        ArmedDoorbell { segment: self.0, value }
    }
}

/// A [`Doorbell`] that is armed until it next rings. It also rings when its links are closed.
#[derive(Clone)]
pub struct ArmedDoorbell {
    segment: Arc<Segment>,
    value: u32,
}

impl ArmedDoorbell {
    /// Sleeps until the doorbell rings, or for `limit`. A signal may end the sleep sooner.
    pub fn sleep(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| futex::Timespec::try_from(limit).ok());
        let word = self.segment.doorbell_word();
        let _ = futex::wait(word, futex::Flags::empty(), self.value, limit.as_ref());
    }

    /// Whether it has rung since it was armed.
    pub fn has_rung(&self) -> bool {
        self.segment.doorbell_word().load(Relaxed) != self.value
    }

    /// Whether both are armings of the same doorbell.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.segment, &other.segment)
    }
}
