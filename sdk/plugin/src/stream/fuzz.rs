//! Fuzzes the reader of a stream with arbitrary bytes.

use std::io::{self, Read, Write};

use super::{PREFIX, Stream, StreamConnection};
use crate::{Connection, MemoryKind, NetBuffer, ReceiveBuffer};

/// A stream that returns fixed bytes, a given number at a time, and then ends.
struct FixedStream<'a>(&'a [u8], usize);

impl Read for FixedStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(self.1 as u64).read(buffer)
    }
}

impl Write for FixedStream<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        Ok(buffer.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for FixedStream<'_> {}

/// Reads messages from `bytes`, whose first byte sets the size of each read. Panics unless each
/// message is the bytes after its size prefix, and the first oversized or truncated message is an
/// error.
pub fn fuzz_stream(bytes: &[u8]) {
    const ROOM: usize = 200;
    let Some((&step, mut rest)) = bytes.split_first() else { return };
    let mut room = [0; ROOM];
    let mut connection = StreamConnection::new(FixedStream(rest, usize::from(step) + 1));
    loop {
        let buffer =
            NetBuffer { address: room.as_mut_ptr(), size: ROOM, kind: MemoryKind::HOST, key: 0 };
        connection.post_receive(ReceiveBuffer(buffer)).expect("posting only queues");
        let polls = std::iter::repeat_with(|| connection.poll_receive());
        let got = polls.filter_map(Result::transpose).next().and_then(Result::ok);
        let expected = rest.split_first_chunk::<PREFIX>().and_then(|(size, rest)| {
            rest.split_at_checked(usize::from_le_bytes(*size))
                .filter(|expected| expected.0.len() <= ROOM)
        });
        assert_eq!(got.map(|(_, size)| &room[..size]), expected.map(|expected| expected.0));
        let Some(expected) = expected else { return };
        rest = expected.1;
    }
}
