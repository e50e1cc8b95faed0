//! Encryption for a job's id, where it must pass through hands that are not trusted.

use std::io;

use chacha20poly1305::aead::{Aead, KeyInit};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use crate::{JobKey, handshake};

/// XChaCha20's nonces are long enough to be drawn at random.
const NONCE_BYTES: usize = 24;
const TAG_BYTES: usize = 16;

/// Hides and authenticates values, with XChaCha20-Poly1305.
pub struct Seal(XChaCha20Poly1305);

impl Seal {
    /// How much longer a value is when it is sealed.
    pub const OVERHEAD: usize = NONCE_BYTES + TAG_BYTES;

    /// A seal under a key that serves nothing else.
    pub fn new(key: [u8; 32]) -> Seal {
        Seal(XChaCha20Poly1305::new(&key.into()))
    }

    /// The seal for an id in a store, among the holders of a job key.
    pub fn for_store(key: &JobKey) -> Seal {
        Seal::new(key.derive("oxccl membership: seal on a job id", &[]))
    }

    /// A fresh nonce, and then `value` encrypted.
    pub fn close(&self, value: &[u8]) -> io::Result<Vec<u8>> {
        let nonce = handshake::random::<NONCE_BYTES>()?;
        let encrypted = self.0.encrypt(&XNonce::from(nonce), value);
        let encrypted = encrypted.map_err(|_| io::Error::other("it is too long to encrypt"))?;
        Ok([&nonce[..], &encrypted].concat())
    }

    /// The value that was closed with this key, unless `sealed` is anything else.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, encrypted) = sealed.split_first_chunk::<NONCE_BYTES>()?;
        self.0.decrypt(&XNonce::from(*nonce), encrypted).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_hides_its_value_and_opens_only_whole_and_with_its_key() {
        let (seal, value) = (Seal::new([1; 32]), [7; 128]);
        let sealed = seal.close(&value).unwrap();
        assert_eq!(sealed.len(), value.len() + Seal::OVERHEAD);
        assert!(!sealed.windows(4).any(|bytes| bytes == [7; 4]));
        assert_ne!(seal.close(&value).unwrap()[NONCE_BYTES..], sealed[NONCE_BYTES..]);
        assert_eq!(seal.open(&sealed).unwrap(), value);
        assert_eq!(Seal::new([2; 32]).open(&sealed), None);
        for position in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[position] ^= 1;
            assert_eq!([seal.open(&changed), seal.open(&sealed[..position])], [None, None]);
        }
    }
}
