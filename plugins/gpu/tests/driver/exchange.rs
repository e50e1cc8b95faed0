//! Sends and receives through slots.

use oxccl_abi::{DEVICE_SLOTS, DEVICE_TRANSFERS, DeviceMemoryBox, DeviceOp, DeviceTransfer};

use crate::test_queue::{Random, TestQueue, wait_until};

const SLOT: usize = 1040;

/// One direction between two ends, whose flags are in `queue`'s pages.
struct TestFifo {
    slots: DeviceMemoryBox,
    full: u64,
    free: u64,
    pieces: usize,
    /// What was sent, from where, and to where.
    messages: Vec<(Vec<u8>, DeviceMemoryBox, DeviceMemoryBox)>,
}

impl TestFifo {
    fn new(queue: &TestQueue, number: usize) -> Self {
        let full = 2 * number * DEVICE_SLOTS;
        let free = (2 * number + 1) * DEVICE_SLOTS;
        (0..DEVICE_SLOTS).for_each(|slot| queue.raise(free + slot, 1));
        let slots = queue.upload(&[0; SLOT * DEVICE_SLOTS]);
        Self {
            slots,
            full: queue.flag(full),
            free: queue.flag(free),
            pieces: 0,
            messages: Vec::new(),
        }
    }

    /// The send and the receive of a new message, which starts one byte into its buffers.
    fn message(&mut self, queue: &TestQueue, size: usize) -> [DeviceTransfer; 2] {
        let mut bytes = Random((self.pieces + size) as u64 ^ self.full).bytes(1 + size);
        bytes[0] = 0;
        let from = queue.upload(&bytes);
        let to = queue.upload(&vec![0; 1 + size]);
        let ends = [(&from, true), (&to, false)].map(|(buffer, sends)| DeviceTransfer {
            buffer: buffer.address() + 1,
            bytes: size as u64,
            slots: self.slots.address(),
            full: self.full,
            free: self.free,
            stamp: 1 + self.messages.len() as u64,
            slot_bytes: SLOT as u32,
            first: (self.pieces % DEVICE_SLOTS) as u8,
            sends,
        });
        self.pieces += size.div_ceil(SLOT).max(1);
        self.messages.push((bytes, from, to));
        ends
    }

    fn assert_delivered(&self, queue: &TestQueue) {
        for (bytes, _, to) in &self.messages {
            assert!(
                queue.read(to.address(), bytes.len()) == *bytes,
                "a message of {}",
                bytes.len() - 1
            );
        }
    }
}

fn exchange(transfers: &[DeviceTransfer]) -> [DeviceOp<'_>; 1] {
    [DeviceOp::Exchange { transfers: transfers.into() }]
}

#[test]
fn a_full_exchange_with_itself_delivers_every_message_in_order() {
    // One block handles the first, and several the second.
    for sizes in [&[0, 1, 17, SLOT][..], &[0, SLOT + 1, 8 * SLOT, 0, 20 * SLOT - 1]] {
        let mut queue = TestQueue::new();
        let mut channels = [0, 1, 2].map(|number| TestFifo::new(&queue, number));
        let message = |at: usize| channels[at % 3].message(&queue, sizes[at % sizes.len()]);
        let transfers = Vec::from_iter((0..DEVICE_TRANSFERS / 2).flat_map(message));
        queue.run(&exchange(&transfers));
        assert_eq!(queue.stopped_at(), 0);
        channels.iter().for_each(|channel| channel.assert_delivered(&queue));
    }
}

#[test]
fn a_ring_of_queues_on_one_gpu_all_run_at_once() {
    const RANKS: usize = 6;
    let mut queues = Vec::from_iter((0..RANKS).map(|_| TestQueue::new()));
    let mut channels = Vec::from_iter(queues.iter().map(|queue| TestFifo::new(queue, 0)));
    let ends =
        Vec::from_iter(channels.iter_mut().map(|channel| channel.message(&queues[0], 50 * SLOT)));
    for (rank, queue) in queues.iter_mut().enumerate() {
        queue.enqueue(&exchange(&[ends[(rank + 1) % RANKS][1], ends[rank][0]]));
    }
    queues.iter_mut().for_each(TestQueue::finish);
    channels.iter().for_each(|channel| channel.assert_delivered(&queues[0]));
}

#[test]
fn a_receive_with_no_send_holds_up_no_other_and_ends_at_an_abort_or_a_wrong_stamp() {
    let stops: [fn(&TestQueue); 2] = [TestQueue::abort, |queue| queue.raise(0, 99)];
    for stop in stops {
        let mut queue = TestQueue::new();
        let reader = TestQueue::new();
        let mut idle = TestFifo::new(&queue, 0);
        let mut busy = TestFifo::new(&queue, 1);
        let [_, never] = idle.message(&queue, 1);
        let [send, receive] = busy.message(&queue, 40 * SLOT);
        queue.enqueue(&[exchange(&[never, receive, send])[0], queue.signal(100, 1)]);
        wait_until(|| {
            (16..24).all(|full| queue.turns(full) == 10)
                && (24..32).all(|free| queue.value(free) == 1)
        });
        busy.assert_delivered(&reader);
        assert_eq!(queue.turns(0), 1);
        stop(&queue);
        queue.finish();
        assert_eq!((queue.stopped_at(), queue.value(100)), (queue.flag(0), 0));
    }
}

#[test]
fn an_exchange_past_its_limits_is_refused() {
    let mut queue = TestQueue::new();
    let [send, _] = TestFifo::new(&queue, 0).message(&queue, 1);
    for (transfers, why) in [
        (&[send; DEVICE_TRANSFERS + 1][..], "an exchange has at most 64 transfers, not 65"),
        (&[DeviceTransfer { slot_bytes: 0, ..send }], "a transfer's slots are empty"),
        (&[DeviceTransfer { full: 8, ..send }], "the flag at 0x8 is not aligned to 16 bytes"),
    ] {
        assert_eq!(
            queue.try_enqueue(queue.stream.handle(), &exchange(transfers)).unwrap_err(),
            why
        );
    }
}
