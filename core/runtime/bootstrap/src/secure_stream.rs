//! A control connection after its handshake. Everything on it is encrypted and authenticated.
//!
//! The wire carries Noise records, each after its length in two little-endian bytes. The records'
//! plaintext is a stream of the frames of [`wire`]. Nothing reaches the caller before its whole
//! record has been authenticated.

use std::io;

use oxccl_noise::{MAX_PLAINTEXT, Session, TAG_BYTES};
use serde::Serialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{net::Stream, wire};

/// The least room that a read of the socket is given.
const MIN_READ: usize = 1024;

pub(crate) struct SecureStream {
    socket: Stream,
    session: Box<Session>,
    /// Records that the socket has yet to take.
    unsent: Vec<u8>,
    /// Bytes from the socket that have yet to be decrypted.
    received: Vec<u8>,
    /// Authenticated bytes that the caller has yet to take.
    plaintext: Vec<u8>,
    /// Whether a write has failed. Reading goes on to the end, since a goodbye may be there.
    has_write_failed: bool,
}

impl SecureStream {
    pub(crate) fn new(socket: Stream, session: Session) -> SecureStream {
        SecureStream {
            socket,
            session: Box::new(session),
            unsent: Vec::new(),
            received: Vec::new(),
            plaintext: Vec::new(),
            has_write_failed: false,
        }
    }

    /// The socket, for its addresses and options.
    pub(crate) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// The socket, for a connection that will carry nothing more.
    pub(crate) fn into_socket(self) -> Stream {
        self.socket
    }

    /// Encrypts encoded frames, for [`Self::flush`] or [`Self::transfer`] to send.
    pub(crate) fn queue(&mut self, frames: &[u8]) {
        for plaintext in frames.chunks(MAX_PLAINTEXT) {
            let length = plaintext.len() + TAG_BYTES;
            self.unsent.extend((length as u16).to_le_bytes());
            let start = self.unsent.len();
            self.unsent.resize(start + length, 0);
            self.session.encrypt(plaintext, &mut self.unsent[start..]);
        }
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all(&std::mem::take(&mut self.unsent)).await
    }

    /// Sends `value` as one frame.
    pub(crate) async fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.queue(&wire::encode(value));
        self.flush().await
    }

    /// Sends a connection's last frame if the socket has room for it, and does not wait.
    pub(crate) fn try_send_last(&mut self, value: &impl Serialize) {
        self.queue(&wire::encode(value));
        self.socket.try_write(&std::mem::take(&mut self.unsent)).ok();
    }

    /// Waits for the next frame, and returns its body of at most `limit` bytes.
    pub(crate) async fn receive(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        loop {
            let mut rest = &self.plaintext[..];
            if let Some(body) = wire::take_body(&mut rest, limit)? {
                let body = body.to_vec();
                self.plaintext = rest.to_vec();
                return Ok(body);
            }
            self.transfer().await?;
        }
    }

    /// The authenticated bytes that have arrived. The caller removes those that it has handled.
    pub(crate) fn plaintext(&mut self) -> &mut Vec<u8> {
        &mut self.plaintext
    }

    /// Decrypts one record, or else waits until it has read or written some bytes. Returns whether
    /// there is new plaintext. Cancelling the wait loses nothing.
    ///
    /// A record that fails authentication gives [`io::ErrorKind::InvalidData`].
    pub(crate) async fn transfer(&mut self) -> io::Result<bool> {
        if self.decrypt_record()? {
            return Ok(true);
        }
        self.received.reserve(MIN_READ);
        let has_output = !self.has_write_failed && !self.unsent.is_empty();
        let (mut reader, mut writer) = self.socket.split();
        tokio::select! {
            read = reader.read_buf(&mut self.received) => if read? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            },
            sent = writer.write(&self.unsent), if has_output => match sent {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(_) => self.has_write_failed = true,
            },
        }
        self.decrypt_record()
    }

    /// Decrypts the next record, if all of it has arrived.
    fn decrypt_record(&mut self) -> io::Result<bool> {
        let Some((length, rest)) = self.received.split_first_chunk() else { return Ok(false) };
        let Some(record) = rest.get(..u16::from_le_bytes(*length).into()) else { return Ok(false) };
        let start = self.plaintext.len();
        self.plaintext.resize(start + record.len(), 0);
        let decrypted = self.session.decrypt(record, &mut self.plaintext[start..]);
        self.plaintext.truncate(start + decrypted.as_ref().unwrap_or(&0));
        decrypted.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        self.received.drain(..length.len() + record.len());
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use oxccl_noise::{Initiator, respond};

    use super::*;
    use crate::{background, net};

    const FRAMES: [&str; 3] = ["first", "second", "third"];

    /// The frames that a receiver accepts, if `edit` stands between it and the sender of [`FRAMES`].
    fn accepted(edit: impl FnOnce(Vec<Vec<u8>>) -> Vec<u8> + Send + 'static) -> Vec<String> {
        let run = async move {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let near = net::connect(listener.local_addr().unwrap()).await.unwrap();
            let far = listener.accept().unwrap().0;
            far.set_nonblocking(true).unwrap();
            let far = Stream::new(|| TcpStream::from_std(far)).unwrap();
            let (initiator, first) = Initiator::start(&[1; _], &[]).unwrap();
            let (session, second) = respond(&[1; _], &[], &first).unwrap();
            let mut sender = SecureStream::new(near, initiator.finish(&second).unwrap());
            let mut receiver = SecureStream::new(far, session);

            let records = FRAMES.map(|text| {
                sender.queue(&wire::encode(&text));
                std::mem::take(&mut sender.unsent)
            });
            sender.unsent = edit(records.into());
            sender.flush().await.unwrap();
            drop(sender);
            let mut frames = Vec::new();
            while let Ok(body) = receiver.receive(100).await {
                frames.push(wire::decode(&body).unwrap());
            }
            assert_eq!(receiver.plaintext, [0; 0]);
            frames
        };
        background::run(run).unwrap()
    }

    #[test]
    fn nothing_is_accepted_from_a_changed_or_missing_byte_onwards() {
        assert_eq!(accepted(|records| records.concat()), FRAMES);
        for (record, text) in FRAMES.into_iter().enumerate() {
            for at in 0..2 + wire::encode(&text).len() + TAG_BYTES {
                let edits: [fn(&mut Vec<u8>, usize); 3] = [
                    |bytes, at| bytes[at] ^= 1,
                    |bytes, at| bytes[at] ^= 0x80,
                    |bytes, at| bytes.truncate(at.max(1)),
                ];
                for edit in edits {
                    let frames = accepted(move |mut records| {
                        edit(&mut records[record], at);
                        records[..=record].concat()
                    });
                    assert_eq!(frames, FRAMES[..record], "byte {at} of record {record}");
                }
            }
        }
    }

    #[test]
    fn nothing_is_accepted_from_a_replayed_reordered_or_dropped_record_onwards() {
        for (order, good) in [([0, 0, 1], 1), ([0, 2, 1], 1), ([1, 0, 2], 0), ([0, 1, 0], 2)] {
            let frames = accepted(move |records| order.map(|at| &records[at][..]).concat());
            assert_eq!(frames, FRAMES[..good], "{order:?}");
        }
    }
}
