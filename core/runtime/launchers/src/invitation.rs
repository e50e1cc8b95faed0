//! Carries a job's id through a store that anyone may read and write, for a front end that speaks
//! to the store itself.
//!
//! With a job key, the store gets the id sealed. With none, it gets only the name of a hand-off
//! socket, from which processes of the same user on the same host fetch the id.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use oxccl_bootstrap::{IdCipher, JobKey, Store};
use oxccl_os::explain;

use crate::handoff::Handoff;

/// The first byte of a message says which of the two follows.
const SEALED_ID: u8 = b'K';
const SOCKET_NAME: u8 = b'S';

const HANDOFF_KEY: &str = "oxccl-invitation";

/// Why a rank cannot get the id that an invitation stands for.
#[derive(Debug, thiserror::Error)]
pub enum InvitationError {
    /// Rank 0 has another key than this rank, or only one of the two has a key.
    #[error("it and rank 0 have different job keys. Give every rank the same OXCCL_JOB_KEY")]
    DifferentKey,
    /// There is no key, and rank 0's socket is out of reach.
    #[error(
        "OXCCL_JOB_KEY is not set, and the rank is on another host than rank 0, or in another \
         container, or another user's. The store cannot carry a secret, so give every rank the \
         same OXCCL_JOB_KEY, such as the output of `openssl rand -hex 32`"
    )]
    NoKey,
    /// The hand-off failed.
    #[error("rank 0 could not hand it over: {0}")]
    Handoff(String),
}

/// Rank 0's side. Keep it until the ranks have met.
pub struct Invitation {
    message: Vec<u8>,
    _handoff: Option<Handoff>,
}

impl Invitation {
    /// Invites to the job with this `id` the holders of `key`, or else this user's processes here.
    pub fn new(id: &[u8], key: Option<&JobKey>) -> io::Result<Self> {
        if let Some(key) = key {
            let message = [&[SEALED_ID], &IdCipher::for_store(key).seal(id)?[..]].concat();
            return Ok(Self { message, _handoff: None });
        }
        // The id is random, so this differs between jobs, and it does not give the id away.
        let name = &blake3::derive_key("oxccl launchers: name of a hand-off socket", id)[..16];
        let mut handoff = Handoff::named(hex::encode(name));
        handoff.publish(HANDOFF_KEY, id)?;
        Ok(Self { message: [&[SOCKET_NAME], name].concat(), _handoff: Some(handoff) })
    }

    /// What to put in the store. It differs between invitations, and is no secret.
    pub fn message(&self) -> &[u8] {
        &self.message
    }

    /// The id that `message` stands for, to a rank that has `key`.
    pub fn accept(
        message: &[u8],
        key: Option<&JobKey>,
        timeout: Option<Duration>,
    ) -> Result<Vec<u8>, InvitationError> {
        match (message.split_first(), key) {
            (Some((&SEALED_ID, sealed)), Some(key)) => {
                IdCipher::for_store(key).open(sealed).ok_or(InvitationError::DifferentKey)
            }
            (Some((&SOCKET_NAME, name)), None) => {
                let id = Handoff::named(hex::encode(name)).fetch_published(HANDOFF_KEY, timeout);
                id.map_err(|error| match error.kind() {
                    ErrorKind::ConnectionRefused => InvitationError::NoKey,
                    _ => InvitationError::Handoff(explain(error)),
                })
            }
            _ => Err(InvitationError::DifferentKey),
        }
    }
}
