//! The handshake in which both ends of a connection prove that they know the secret.
//!
//! ```text
//! client  -> preamble, its rank, nonce
//!         <- preamble, nonce               listener
//! client  -> proof
//!         <- proof, or zeros if the client's was wrong
//! ```
//!
//! The client proves itself first, so a client without the secret gets nothing to test guesses of
//! the key against.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    background, descriptors,
    net::{self, Stream},
    wire::VERSION,
};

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
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl HandshakeError {
    /// Whether this shows that the wanted listener is not there, so that retrying is useless.
    pub(crate) fn is_refusal(&self) -> bool {
        !matches!(self, HandshakeError::Io(error) if error.kind() != io::ErrorKind::ConnectionRefused)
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

    /// The client's proof and the listener's. `blake3::Hash` compares in constant time.
    fn proofs(&self, client: u32, nonces: [Key; 2]) -> [blake3::Hash; 2] {
        [b"dial", b"pick"].map(|direction| {
            let mut hasher = blake3::Hasher::new_keyed(&self.key);
            hasher.update(direction).update(&client.to_le_bytes()).update(&self.rank.to_le_bytes());
            hasher.update(nonces.as_flattened()).finalize()
        })
    }

    /// Connects to the listener with this identity at `address`, as the rank `client`.
    pub(crate) async fn connect(
        self,
        address: SocketAddr,
        client: u32,
    ) -> Result<Stream, HandshakeError> {
        let attempt = async {
            let mut stream = net::connect(address).await?;

            // Exchange versions and nonces.
            let nonce = random()?;
            stream.write_all(&[&preamble()[..], &client.to_le_bytes(), &nonce].concat()).await?;
            match version_in(&read::<8>(&mut stream).await?).ok_or(HandshakeError::Foreign)? {
                VERSION => {}
                other => return Err(HandshakeError::Version(other)),
            }

            // Send our proof, and check the listener's.
            let [ours, theirs] = self.proofs(client, [nonce, read(&mut stream).await?]);
            stream.write_all(ours.as_bytes()).await?;
            let proved = theirs == read::<32>(&mut stream).await?;
            descriptors::note_progress();
            if proved { Ok(stream) } else { Err(HandshakeError::WrongKey) }
        };
        tokio::time::timeout(LIMIT, attempt).await.map_err(io::Error::from)?
    }

    /// Runs the listener's side of the handshake, and returns the client's rank. A [`TABLE_READER`]
    /// is checked against `public_identity`.
    pub(crate) async fn answer(
        self,
        public_identity: Self,
        stream: &mut TcpStream,
    ) -> Result<u32, HandshakeError> {
        stream.set_nodelay(true)?;

        // Send our version even if the client's differs, so that the client can report both.
        let version = version_in(&read::<8>(stream).await?).ok_or(HandshakeError::Foreign)?;
        let nonce = random()?;
        stream.write_all(&[&preamble()[..], &nonce].concat()).await?;
        if version != VERSION {
            return Err(HandshakeError::Version(version));
        }

        // Check the client's proof, and send ours only if that was right.
        let client = stream.read_u32_le().await?;
        let identity = if client == TABLE_READER { public_identity } else { self };
        let [theirs, ours] = identity.proofs(client, [read(stream).await?, nonce]);
        let proved = theirs == read::<32>(stream).await?;
        stream.write_all(if proved { ours.as_bytes() } else { &[0; 32] }).await?;
        if proved { Ok(client) } else { Err(HandshakeError::WrongKey) }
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

/// Repeats `attempt`, with growing pauses, until it succeeds or the listener at `address` is shown
/// to be gone.
pub(crate) async fn retry<T, Attempt: Future<Output = Result<T, HandshakeError>>>(
    address: SocketAddr,
    attempt: impl Fn() -> Attempt,
) -> Option<T> {
    let mut pause = Duration::ZERO;
    loop {
        match attempt().await {
            Ok(answer) => return Some(answer),
            Err(failure) if failure.is_refusal() => return None,
            Err(failure) => {
                oxccl_log::trace!(BOOTSTRAP, None, "could not reach {address}: {failure}")
            }
        }
        pause = background::back_off(pause);
        tokio::time::sleep(pause).await;
    }
}
