use std::sync::{Arc, Mutex};

use proptest::prelude::*;

use super::*;
use crate::{MemoryKind, NetBuffer};

/// A loopback stream that transfers the numbers of bytes in `steps`, in turn. A 0 blocks.
#[derive(Clone)]
struct SlowPipe {
    bytes: Arc<Mutex<VecDeque<u8>>>,
    steps: VecDeque<usize>,
}

impl SlowPipe {
    fn step(&mut self, most: usize) -> io::Result<usize> {
        self.steps.rotate_left(1);
        Some(self.steps[0].min(most)).filter(|&n| n > 0).ok_or(ErrorKind::WouldBlock.into())
    }
}

impl Read for SlowPipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let waiting = self.bytes.lock().unwrap().len();
        let count = self.step(waiting.min(buffers.iter().map(|b| b.len()).sum()))?;
        let taken: Vec<u8> = self.bytes.lock().unwrap().drain(..count).collect();
        taken.as_slice().read_vectored(buffers)
    }
}

impl Write for SlowPipe {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        let count = self.step(buffers.iter().map(|b| b.len()).sum())?;
        self.bytes.lock().unwrap().extend(buffers.iter().flat_map(|b| b.iter()).take(count));
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for SlowPipe {}

fn connection(steps: Vec<usize>) -> StreamConnection<SlowPipe> {
    StreamConnection::new(SlowPipe { bytes: Arc::default(), steps: steps.into() })
}

fn as_buffer(bytes: &mut [u8]) -> NetBuffer {
    NetBuffer { address: bytes.as_mut_ptr(), size: bytes.len(), kind: MemoryKind::HOST, key: 0 }
}

proptest! {
    #[test]
    fn messages_arrive_whole_and_in_order_however_the_stream_cuts_them(
        sizes in prop::collection::vec(prop_oneof![0..20usize, 4000..9000usize], 1..NET_QUEUE),
        mut steps in prop::collection::vec(prop_oneof![0..12usize, 1000..30_000usize], 0..6),
        slack in 0..5000usize,
    ) {
        steps.extend([7, 5]);
        let mut connection = connection(steps);
        let message = |(i, &size): (usize, &usize)| (0..size).map(|j| (i * 31 + j) as u8).collect();
        let mut messages: Vec<Vec<u8>> = sizes.iter().enumerate().map(message).collect();
        let mut rooms: Vec<Vec<u8>> = sizes.iter().map(|size| vec![0; size + slack]).collect();
        for (message, room) in messages.iter_mut().zip(&mut rooms) {
            connection.post_send(SendBuffer(as_buffer(message))).unwrap();
            connection.post_receive(ReceiveBuffer(as_buffer(room))).unwrap();
        }
        let mut sent = Vec::new();
        let mut received = Vec::new();
        while sent.len() < sizes.len() || received.len() < sizes.len() {
            sent.extend(connection.poll_send().unwrap().map(|buffer| buffer.raw().size));
            let done = connection.poll_receive().unwrap();
            received.extend(done.map(|(mut buffer, size)| buffer.bytes_mut()[..size].to_vec()));
        }
        prop_assert_eq!(sent, sizes);
        prop_assert_eq!(received, messages);
    }

    #[test]
    fn a_corrupt_stream_gives_its_valid_messages_and_then_an_error(
        step: u8,
        sizes in prop::collection::vec(0..220_usize, 1..6),
        (at, byte) in any::<(prop::sample::Index, u8)>(),
    ) {
        let message = |&size: &usize| size.to_le_bytes().into_iter().chain(0..size as u8);
        let mut bytes: Vec<u8> = sizes.iter().flat_map(message).collect();
        *at.get_mut(&mut bytes) = byte;
        fuzz::fuzz_stream(&[&[step][..], &bytes].concat());
    }
}

#[test]
fn a_message_larger_than_its_buffer_is_an_error() {
    let mut connection = connection(vec![100]);
    let mut message = [1; 9];
    let mut room = [0; 8];
    connection.post_send(SendBuffer(as_buffer(&mut message))).unwrap();
    connection.post_receive(ReceiveBuffer(as_buffer(&mut room))).unwrap();
    assert!(connection.poll_send().unwrap().is_some());
    let error = connection.poll_receive().unwrap_err();
    assert_eq!(error.to_string(), "received a message of 9 bytes, and the buffer holds only 8");
    assert_eq!(room, [0; 8]);
}
