//! Encryption for a job's id, where it passes through a store or a channel that is not trusted.

use std::io;

use chacha20poly1305::aead::{Aead, KeyInit};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use crate::{JobKey, handshake};

/// XChaCha20's nonces are long enough to be drawn at random.
const NONCE_BYTES: usize = 24;
const TAG_BYTES: usize = 16;

/// Encrypts and authenticates values, with XChaCha20-Poly1305.
pub struct IdCipher(XChaCha20Poly1305);

impl IdCipher {
    /// How much longer a value is when it is sealed.
    pub const OVERHEAD: usize = NONCE_BYTES + TAG_BYTES;

    /// A cipher with a key that is used for nothing else.
    pub fn new(key: [u8; 32]) -> IdCipher {
        IdCipher(XChaCha20Poly1305::new(&key.into()))
    }

    /// The cipher for an id in a store, shared by the holders of a job key.
    pub fn for_store(key: &JobKey) -> IdCipher {
        IdCipher::new(key.derive("oxccl membership: seal on a job id", &[]))
    }

    /// Returns a fresh nonce, followed by `value` encrypted.
    pub fn seal(&self, value: &[u8]) -> io::Result<Vec<u8>> {
        let nonce = handshake::random::<NONCE_BYTES>()?;
        let encrypted = self.0.encrypt(&XNonce::from(nonce), value);
        let encrypted = encrypted.map_err(|_| io::Error::other("it is too long to encrypt"))?;
        Ok([&nonce[..], &encrypted].concat())
    }

    /// The value in `sealed`, if it was sealed with this key and is unchanged.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, encrypted) = sealed.split_first_chunk::<NONCE_BYTES>()?;
        self.0.decrypt(&XNonce::from(*nonce), encrypted).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_is_hidden_and_opens_only_intact_and_with_its_key() {
        let cipher = IdCipher::new([1; 32]);
        let value = [7; 128];
        let sealed = cipher.seal(&value).unwrap();
        assert_eq!(sealed.len(), value.len() + IdCipher::OVERHEAD);
        assert!(!sealed.windows(4).any(|bytes| bytes == [7; 4]));
        assert_ne!(cipher.seal(&value).unwrap()[NONCE_BYTES..], sealed[NONCE_BYTES..]);
        assert_eq!(cipher.open(&sealed).unwrap(), value);
        assert_eq!(IdCipher::new([2; 32]).open(&sealed), None);
        for position in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[position] ^= 1;
            assert_eq!([cipher.open(&changed), cipher.open(&sealed[..position])], [None, None]);
        }
    }
}
