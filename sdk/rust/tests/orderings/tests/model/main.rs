//! Checks the lock-free code with loom, and checks the check: it must fail when any one ordering is
//! weakened. The files are the product's own, compiled against the atomics of [`sync`].

#[path = "../../../../src/drive/baton.rs"]
mod baton;
#[path = "../../../../../../core/engine/src/link/shm/ring.rs"]
mod ring;
mod sync;

use std::{ptr, sync::Arc};

use loom::{
    cell::Cell,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};

use crate::{
    baton::Baton,
    ring::{Epoch, Port, Ring},
    sync::assert_needs_every_ordering,
};

/// Plain memory that two threads share. loom fails any access that nothing orders.
#[derive(Default)]
struct Plain(Cell<u64>);

// SAFETY: loom runs one thread at a time, and reports what would be a race.
unsafe impl Sync for Plain {}

const SLOTS: usize = 2;

/// Sends `frames` through a ring, each in its slot and, as a slice of the pool is, outside it.
fn pass(origin: u64, frames: u64) {
    #[derive(Default)]
    struct Memory {
        ports: [Port<Plain, SLOTS>; 2],
        pool: [Plain; SLOTS],
    }
    let end = move |memory: &Memory, rank: usize| {
        let ports = [rank, 1 - rank].map(|port| ptr::from_ref(&memory.ports[port]));
        // SAFETY: each thread keeps the memory for as long as its end.
        unsafe { Ring::new(ports, origin) }
    };
    let memory = Arc::new(Memory::default());
    let shared = memory.clone();
    let reader = thread::spawn(move || {
        let mut ring = end(&shared, 1);
        for frame in origin..origin + frames {
            while ring.peek().is_none() {
                thread::yield_now();
            }
            assert_eq!(ring.peek().map(|body| body.0.get()), Some(frame));
            assert_eq!(shared.pool[ring.consumed() as usize % SLOTS].0.get(), frame);
            ring.consume();
        }
    });
    let (mut ring, mut freed) = (end(&memory, 0), Vec::new());
    for frame in origin..origin + frames {
        while !ring.has_room() {
            thread::yield_now();
            freed.extend(ring.look());
        }
        memory.pool[ring.sent() as usize % SLOTS].0.set(frame);
        ring.vacant().0.set(frame);
        ring.publish();
    }
    reader.join().unwrap();
    freed.extend(ring.look());
    assert!(freed.into_iter().eq(origin..origin + frames) && ring.taken() == ring.sent());
}

#[test]
fn a_ring_passes_each_frame_once_and_reuses_a_slot_only_when_it_is_free() {
    assert_needs_every_ordering(4, || pass(0, 4));
}

#[test]
fn a_ring_is_the_same_when_its_numbers_wrap() {
    assert_needs_every_ordering(4, || pass(u64::from(u32::MAX) - 2, 4));
}

#[test]
fn a_reader_that_saw_a_buffer_reused_sees_the_loan_ended() {
    assert_needs_every_ordering(2, || {
        // The owner's writes do race with the reader, so the buffer is an atomic that orders nothing.
        let memory = Arc::new((Epoch::default(), AtomicU32::new(1)));
        memory.0.open();
        let shared = memory.clone();
        let owner = thread::spawn(move || {
            shared.0.revoke();
            shared.1.store(2, Relaxed);
        });
        let read = memory.1.load(Relaxed);
        assert!(!memory.0.still_lends() || read == 1);
        owner.join().unwrap();
    });
}

#[test]
fn a_baton_has_one_holder_who_sees_what_the_last_wrote() {
    assert_needs_every_ordering(2, || {
        let baton = Arc::new(Baton::new(Plain::default()));
        let add = |baton: &Baton<Plain>| {
            let held = &mut *baton.take();
            held.0.set(held.0.get() + 1);
        };
        let shared = baton.clone();
        let rival = thread::spawn(move || add(&shared));
        add(&baton);
        add(&baton);
        rival.join().unwrap();
        assert_eq!(baton.take().0.get(), 3);
    });
}

#[test]
fn a_baton_that_is_only_tried_for_has_one_holder_too() {
    assert_needs_every_ordering(2, || {
        let baton = Arc::new(Baton::new(Plain::default()));
        let add = |held: &mut Plain| held.0.set(held.0.get() + 1);
        let shared = baton.clone();
        let rival = thread::spawn(move || shared.try_take().map(|mut held| add(&mut held)));
        add(&mut baton.take());
        let is_added = rival.join().unwrap().is_some();
        assert_eq!(baton.take().0.get(), if is_added { 2 } else { 1 });
    });
}
