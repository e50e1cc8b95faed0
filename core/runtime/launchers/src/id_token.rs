//! Passes a job id through a store that anyone may read and write, for a front end that accesses
//! the store itself.
//!
//! With a job key, the store holds the encrypted id. Without a key, the store holds only the name
//! of a Unix socket, from which the same user's processes on the same host fetch the id.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use oxccl_bootstrap::{IdCipher, JobKey, Store};
use oxccl_os::explain;

use crate::local_store::LocalStore;

/// The first byte of a token says which of these two follows.
const SEALED_ID: u8 = b'K';
const SOCKET_NAME: u8 = b'S';

const LOCAL_STORE_KEY: &str = "oxccl-invitation";

/// Why a rank cannot turn a token into the job id.
#[derive(Debug, thiserror::Error)]
pub enum IdTokenError {
    /// This rank's key differs from rank 0's, or only one of them has a key.
    #[error("this rank and rank 0 have different job keys. Give every rank the same OXCCL_JOB_KEY")]
    DifferentKey,
    /// There is no key, and this rank cannot reach rank 0's socket.
    #[error(
        "OXCCL_JOB_KEY is not set, and the rank is on another host than rank 0, or in another \
         container, or another user's. The store cannot carry a secret, so give every rank the \
         same OXCCL_JOB_KEY, such as the output of `openssl rand -hex 32`"
    )]
    NoKey,
    /// Fetching the id from rank 0's socket failed.
    #[error("fetching the id from rank 0 failed: {0}")]
    LocalStore(String),
}

/// A public token that stands for a job id. Rank 0 must keep it until the rendezvous ends.
pub struct IdToken {
    message: Vec<u8>,
    _local_store: Option<LocalStore>,
}

impl IdToken {
    /// Makes a token that the holders of `key` can open. Without a key, only this user's processes
    /// on this host can open the token.
    pub fn new(id: &[u8], key: Option<&JobKey>) -> io::Result<Self> {
        if let Some(key) = key {
            let message = [&[SEALED_ID], &IdCipher::for_store(key).seal(id)?[..]].concat();
            return Ok(Self { message, _local_store: None });
        }
        // The id is random, so its hash differs between jobs and does not reveal the id.
        let name = &blake3::derive_key("oxccl launchers: name of a hand-off socket", id)[..16];
        let mut local_store = LocalStore::named(hex::encode(name));
        local_store.publish(LOCAL_STORE_KEY, id)?;
        Ok(Self { message: [&[SOCKET_NAME], name].concat(), _local_store: Some(local_store) })
    }

    /// The bytes to put in the store. They differ between tokens, and are not secret.
    pub fn message(&self) -> &[u8] {
        &self.message
    }

    /// Turns the `message` from the store back into the job id, on a rank that has `key`.
    pub fn accept(
        message: &[u8],
        key: Option<&JobKey>,
        timeout: Option<Duration>,
    ) -> Result<Vec<u8>, IdTokenError> {
        match (message.split_first(), key) {
            (Some((&SEALED_ID, sealed)), Some(key)) => {
                IdCipher::for_store(key).open(sealed).ok_or(IdTokenError::DifferentKey)
            }
            (Some((&SOCKET_NAME, name)), None) => {
                let id =
                    LocalStore::named(hex::encode(name)).fetch_published(LOCAL_STORE_KEY, timeout);
                id.map_err(|error| match error.kind() {
                    ErrorKind::ConnectionRefused => IdTokenError::NoKey,
                    _ => IdTokenError::LocalStore(explain(error)),
                })
            }
            _ => Err(IdTokenError::DifferentKey),
        }
    }
}
