//! The handshake that opens a control connection: the protocol's version, and then Noise.
//!
//! ```text
//! client  -> preamble, its rank, Noise's first message
//!         <- preamble, Noise's second message, or zeros if the first was wrong     listener
//! ```
//!
//! A client without the secret gets nothing that depends on the key, and so nothing to test guesses
//! against. A first message can be replayed, so a listener trusts a client only once the client's
//! first frame has been authenticated.

use std::{io, time::Duration};

use oxccl_noise::{HandshakeMessage, Initiator, NoiseError};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{descriptors, net::Stream, secure_stream::SecureStream, wire::VERSION};

pub(crate) type Key = [u8; 32];
/// A random value of each rank's listener, so that a later job on the same port is not mistaken for
/// this job.
pub(crate) type Token = [u8; 16];

/// A pseudo-rank: the rendezvous server, or a rank that forwards its result.
pub(crate) const SERVER: u32 = u32::MAX;
/// A pseudo-rank: a client that sends one query.
pub(crate) const QUERY_CLIENT: u32 = u32::MAX - 1;
/// A pseudo-rank: a client that has only the secret, and asks for the rank table.
pub(crate) const TABLE_READER: u32 = u32::MAX - 2;
/// How long one attempt may take.
pub(crate) const LIMIT: Duration = Duration::from_secs(10);
const MAGIC: &[u8; 6] = b"oxccl\0";

/// A listener's rank, and the key that a client must know to connect to it.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    rank: u32,
    key: Key,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum HandshakeError {
    #[error("another program answered")]
    Foreign,
    #[error("it speaks protocol version {0}")]
    Version(u16),
    #[error("its key differs")]
    WrongKey,
    /// This host has no route to any of the listener's addresses. The text lists them.
    #[error("{0}")]
    NoRoute(String),
    /// No host answered at any of the listener's addresses. The text lists them.
    #[error("{0}")]
    NoAnswer(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<NoiseError> for HandshakeError {
    fn from(error: NoiseError) -> Self {
        match error {
            NoiseError::NotAuthentic => HandshakeError::WrongKey,
            NoiseError::Local(_) => io::Error::other(error).into(),
        }
    }
}

impl HandshakeError {
    /// Whether this shows that the wanted listener is not there, so that retrying is useless.
    pub(crate) fn is_refusal(&self) -> bool {
        match self {
            Self::Foreign | Self::Version(_) | Self::WrongKey => true,
            Self::NoRoute(_) | Self::NoAnswer(_) => false,
            Self::Io(error) => error.kind() == io::ErrorKind::ConnectionRefused,
        }
    }
}

impl Identity {
    pub(crate) fn of_rank(secret: &Key, rank: u32, token: &Token) -> Identity {
        Identity { rank, key: blake3::keyed_hash(secret, token).into() }
    }

    pub(crate) fn of_server(secret: &Key) -> Identity {
        Identity::of_rank(secret, SERVER, &Token::default())
    }

    /// The identity that every rank of a job shows to a [`TABLE_READER`].
    pub(crate) fn for_table_readers(secret: &Key) -> Identity {
        Identity::of_rank(secret, TABLE_READER, &Token::default())
    }

    /// What Noise authenticates besides its own messages: all that is sent in the clear, and the
    /// listener's rank.
    fn context(&self, client: u32) -> Vec<u8> {
        [&preamble()[..], &client.to_le_bytes(), &self.rank.to_le_bytes()].concat()
    }

    /// Runs the handshake as the rank `client`, with the listener that has this identity.
    pub(crate) async fn initiate(
        self,
        mut stream: Stream,
        client: u32,
    ) -> Result<SecureStream, HandshakeError> {
        let attempt = async {
            let (initiator, first) = Initiator::start(&self.key, &self.context(client))?;
            stream.write_all(&[&preamble()[..], &client.to_le_bytes(), &first].concat()).await?;
            match version_in(&read::<8>(&mut stream).await?).ok_or(HandshakeError::Foreign)? {
                VERSION => {}
                other => return Err(HandshakeError::Version(other)),
            }
            let second = read(&mut stream).await?;
            descriptors::note_progress();
            Ok(SecureStream::new(stream, initiator.finish(&second)?))
        };
        tokio::time::timeout(LIMIT, attempt).await.map_err(io::Error::from)?
    }

    /// Runs the listener's side of the handshake, and returns the rank that the client claims. A
    /// [`TABLE_READER`] is checked against `public_identity`.
    pub(crate) async fn answer(
        self,
        public_identity: Self,
        mut stream: Stream,
    ) -> Result<(u32, SecureStream), HandshakeError> {
        stream.set_nodelay(true)?;

        // Send our version even if the client's differs, so that the client can report both.
        let version = version_in(&read::<8>(&mut stream).await?).ok_or(HandshakeError::Foreign)?;
        if version != VERSION {
            stream.write_all(&preamble()).await?;
            return Err(HandshakeError::Version(version));
        }

        // Answer with Noise's second message only if the first was made with the key.
        let client = stream.read_u32_le().await?;
        let identity = if client == TABLE_READER { public_identity } else { self };
        let first = read(&mut stream).await?;
        let response = oxccl_noise::respond(&identity.key, &identity.context(client), &first);
        let second: HandshakeMessage = response.as_ref().map_or([0; _], |(_, second)| *second);
        stream.write_all(&[&preamble()[..], &second].concat()).await?;
        Ok((client, SecureStream::new(stream, response?.0)))
    }
}

/// The bytes that open an id and a connection, in every version of the protocol.
pub(crate) fn preamble() -> [u8; 8] {
    let mut bytes = [0; 8];
    bytes[..6].copy_from_slice(MAGIC);
    bytes[6..].copy_from_slice(&VERSION.to_le_bytes());
    bytes
}

/// The version in the preamble that `bytes` start with, if they start with one.
pub(crate) fn version_in(bytes: &[u8]) -> Option<u16> {
    Some(u16::from_le_bytes(*bytes.strip_prefix(MAGIC)?.first_chunk()?))
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

async fn read<const N: usize>(stream: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}
