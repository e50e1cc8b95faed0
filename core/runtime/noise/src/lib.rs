//! Encrypts and authenticates one connection between two holders of a key. Control connections and
//! links both use it.
//!
//! The protocol is `Noise_NNpsk0_25519_AESGCM_SHA256`, as the snow crate implements it. An
//! [`Initiator`] sends one handshake message, [`respond`] answers with another, and then each end
//! has a [`Session`]. The session's keys come from ephemeral Diffie-Hellman keys, so they are new
//! for each connection, and a recording stays unreadable to someone who has the shared key.
//!
//! The first handshake message can be replayed. The responder therefore knows that its peer holds
//! the key only once it has decrypted a record. The crate does no I/O.

#![forbid(unsafe_code)]

use snow::{Builder, HandshakeState, TransportState};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// How many bytes longer a record is than its plaintext.
pub const TAG_BYTES: usize = 16;
/// The longest record that Noise allows.
pub const MAX_RECORD: usize = 65535;
/// The most plaintext in a record.
pub const MAX_PLAINTEXT: usize = MAX_RECORD - TAG_BYTES;

/// Each direction changes its key after this many records, which hold under 64 GiB. AES-GCM's
/// security margin shrinks with the data under one key, and a link may carry terabytes.
const RECORDS_PER_KEY: u64 = 1 << 20;

/// The key that both ends share.
pub type Key = [u8; 32];

/// Either message of the handshake: an ephemeral public key, and a tag.
pub type HandshakeMessage = [u8; 32 + TAG_BYTES];

/// Why a handshake or a record failed. The connection must then be dropped.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoiseError {
    /// The peer has another key or context, or bytes were changed, repeated, dropped or reordered.
    #[error("a message failed authentication")]
    NotAuthentic,
    /// This end failed, for example to get random bytes.
    #[error("encryption failed: {0}")]
    Local(snow::Error),
}

impl NoiseError {
    /// Every failure to read a peer's message is due to the message.
    fn reading(_: snow::Error) -> Self {
        Self::NotAuthentic
    }
}

fn builder<'a>(key: &'a Key, context: &'a [u8]) -> Result<Builder<'a>, snow::Error> {
    Builder::new(PROTOCOL.parse()?).psk(0, key)?.prologue(context)
}

fn write(state: &mut HandshakeState) -> Result<HandshakeMessage, NoiseError> {
    let mut message = [0; _];
    state.write_message(&[], &mut message).map_err(NoiseError::Local)?;
    Ok(message)
}

fn read(state: &mut HandshakeState, message: &HandshakeMessage) -> Result<(), NoiseError> {
    state.read_message(message, &mut [0; TAG_BYTES]).map(drop).map_err(NoiseError::reading)
}

/// The end that has sent the first handshake message, and waits for the second.
pub struct Initiator(Box<HandshakeState>);

impl Initiator {
    /// Starts a handshake, and returns its first message. `context` says what the connection is
    /// for, and the handshake fails unless the responder has the same bytes.
    pub fn start(key: &Key, context: &[u8]) -> Result<(Self, HandshakeMessage), NoiseError> {
        let state = builder(key, context).and_then(Builder::build_initiator);
        let mut state = Box::new(state.map_err(NoiseError::Local)?);
        let first = write(&mut state)?;
        Ok((Self(state), first))
    }

    /// Ends the handshake with the responder's message.
    pub fn finish(mut self, second: &HandshakeMessage) -> Result<Session, NoiseError> {
        read(&mut self.0, second)?;
        Session::after(*self.0)
    }
}

/// Checks an initiator's message, and returns the session and the message to answer with.
pub fn respond(
    key: &Key,
    context: &[u8],
    first: &HandshakeMessage,
) -> Result<(Session, HandshakeMessage), NoiseError> {
    let state = builder(key, context).and_then(Builder::build_responder);
    let mut state = state.map_err(NoiseError::Local)?;
    read(&mut state, first)?;
    let second = write(&mut state)?;
    Ok((Session::after(state)?, second))
}

/// The keys of one connection, for both directions. Records must be decrypted in the order in
/// which they were encrypted, each once.
pub struct Session(TransportState);

impl Session {
    fn after(handshake: HandshakeState) -> Result<Self, NoiseError> {
        handshake.into_transport_mode().map(Self).map_err(NoiseError::Local)
    }

    /// Writes the next record to the start of `record`, and returns its length.
    ///
    /// # Panics
    /// If `plaintext` is longer than [`MAX_PLAINTEXT`], or `record` has no room for it and a tag.
    #[inline]
    pub fn encrypt(&mut self, plaintext: &[u8], record: &mut [u8]) -> usize {
        let len = self.0.write_message(plaintext, record).expect("the plaintext fits the record");
        if self.0.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_outgoing();
        }
        len
    }

    /// Writes the plaintext of the peer's next record to the start of `plaintext`, and returns its
    /// length. It may overwrite as many bytes as the record has, also when it fails. If `plaintext`
    /// is shorter than the record, it allocates.
    #[inline]
    pub fn decrypt(&mut self, record: &[u8], plaintext: &mut [u8]) -> Result<usize, NoiseError> {
        let len = self.0.read_message(record, plaintext).map_err(NoiseError::reading)?;
        if self.0.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_incoming();
        }
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Key = [7; 32];

    fn connect() -> (Session, Session) {
        let (initiator, first) = Initiator::start(&KEY, b"link").unwrap();
        let (responder, second) = respond(&KEY, b"link", &first).unwrap();
        (initiator.finish(&second).unwrap(), responder)
    }

    fn encrypt(session: &mut Session, plaintext: &[u8]) -> Vec<u8> {
        let mut record = vec![0; plaintext.len() + TAG_BYTES];
        assert_eq!(session.encrypt(plaintext, &mut record), record.len());
        record
    }

    fn decrypt(session: &mut Session, record: &[u8]) -> Result<Vec<u8>, NoiseError> {
        let mut plaintext = vec![0; record.len()];
        session.decrypt(record, &mut plaintext).map(|len| plaintext[..len].to_vec())
    }

    #[test]
    fn records_of_every_size_pass_both_ways() {
        let (mut a, mut b) = connect();
        for len in [0, 1, 4096, MAX_PLAINTEXT] {
            let plaintext = vec![len as u8; len];
            assert_eq!(decrypt(&mut b, &encrypt(&mut a, &plaintext)).unwrap(), plaintext);
            assert_eq!(decrypt(&mut a, &encrypt(&mut b, &plaintext)).unwrap(), plaintext);
        }
    }

    #[test]
    fn a_handshake_needs_the_same_key_and_context() {
        let (_, first) = Initiator::start(&KEY, b"link").unwrap();
        assert_eq!(respond(&[8; 32], b"link", &first).err(), Some(NoiseError::NotAuthentic));
        assert_eq!(respond(&KEY, b"other", &first).err(), Some(NoiseError::NotAuthentic));
    }

    #[test]
    fn a_changed_repeated_reordered_or_reflected_record_is_refused() {
        let (mut a, mut b) = connect();
        let [first, second] = [b"one", b"two"].map(|text| encrypt(&mut a, text));
        for bit in 0..8 * first.len() {
            let mut changed = first.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decrypt(&mut b, &changed), Err(NoiseError::NotAuthentic));
        }
        (0..first.len()).for_each(|len| assert!(decrypt(&mut b, &first[..len]).is_err()));
        assert!(decrypt(&mut b, &second).is_err() && decrypt(&mut a, &first).is_err());
        assert_eq!(decrypt(&mut b, &first).unwrap(), b"one");
        assert!(decrypt(&mut b, &first).is_err());
    }

    #[test]
    fn someone_who_has_the_key_and_a_recording_cannot_read_the_records() {
        let (initiator, first) = Initiator::start(&KEY, b"link").unwrap();
        let (_, second) = respond(&KEY, b"link", &first).unwrap();
        let record = encrypt(&mut initiator.finish(&second).unwrap(), b"gradient");
        let (mut replayed, _) = respond(&KEY, b"link", &first).unwrap();
        assert!(decrypt(&mut replayed, &record).is_err());
    }

    #[test]
    fn both_ends_change_keys_at_the_same_record() {
        let (mut a, mut b) = connect();
        let (mut record, mut plaintext) = ([0; TAG_BYTES], [0; TAG_BYTES]);
        for _ in 0..RECORDS_PER_KEY {
            a.encrypt(&[], &mut record);
            b.decrypt(&record, &mut plaintext).unwrap();
        }
        assert_eq!(decrypt(&mut b, &encrypt(&mut a, b"next")).unwrap(), b"next");
    }
}
