//! How both ends of a connection prove that they know the secret.
//!
//! ```text
//! caller  -> preamble, who it is, nonce
//!         <- preamble, nonce               listener
//! caller  -> proof
//!         <- proof, or zeros if the caller's was wrong
//! ```
//!
//! The caller goes first, so a stranger who dials gets nothing to test guesses of a key against.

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
/// Drawn by each listener of a rank, so that a later job on the same port is not taken for it.
pub(crate) type Token = [u8; 16];

/// In place of a rank: the meeting point, or whoever passes on its verdict.
pub(crate) const MEETING: u32 = u32::MAX;
/// In place of a rank: a caller that brings one letter.
pub(crate) const VISITOR: u32 = u32::MAX - 1;
/// In place of a rank: a caller that has the secret alone, and asks for the roster.
pub(crate) const ENQUIRER: u32 = u32::MAX - 2;
/// How long one attempt may take.
pub(crate) const LIMIT: Duration = Duration::from_secs(10);
const MAGIC: &[u8; 6] = b"oxccl\0";

/// Whom a listener stands for.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    rank: u32,
    key: Key,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("another program answered")]
    Foreign,
    #[error("it speaks protocol version {0}")]
    Version(u16),
    #[error("its key differs")]
    WrongKey,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Failure {
    /// Whether this shows that the listener we want is not there, so that retrying is futile.
    pub(crate) fn is_refusal(&self) -> bool {
        !matches!(self, Failure::Io(error) if error.kind() != io::ErrorKind::ConnectionRefused)
    }
}

impl Identity {
    pub(crate) fn of_rank(secret: &Key, rank: u32, token: &Token) -> Identity {
        Identity { rank, key: blake3::keyed_hash(secret, token).into() }
    }

    pub(crate) fn of_meeting_point(secret: &Key) -> Identity {
        Identity::of_rank(secret, MEETING, &Token::default())
    }

    /// What every rank of a job is to an [`ENQUIRER`].
    pub(crate) fn for_enquirers(secret: &Key) -> Identity {
        Identity::of_rank(secret, ENQUIRER, &Token::default())
    }

    /// The caller's proof and the listener's. `blake3::Hash` compares in constant time.
    fn proofs(&self, caller: u32, nonces: [Key; 2]) -> [blake3::Hash; 2] {
        [b"dial", b"pick"].map(|direction| {
            let mut hasher = blake3::Hasher::new_keyed(&self.key);
            hasher.update(direction).update(&caller.to_le_bytes()).update(&self.rank.to_le_bytes());
            hasher.update(nonces.as_flattened()).finalize()
        })
    }

    /// Connects to this listener at `address`, as `caller`.
    pub(crate) async fn dial(self, address: SocketAddr, caller: u32) -> Result<Stream, Failure> {
        let attempt = async {
            let mut stream = net::connect(address).await?;
            let nonce = random()?;
            stream.write_all(&[&preamble()[..], &caller.to_le_bytes(), &nonce].concat()).await?;
            match version_in(&read::<8>(&mut stream).await?).ok_or(Failure::Foreign)? {
                VERSION => {}
                other => return Err(Failure::Version(other)),
            }
            let [ours, theirs] = self.proofs(caller, [nonce, read(&mut stream).await?]);
            stream.write_all(ours.as_bytes()).await?;
            let proved = theirs == read::<32>(&mut stream).await?;
            descriptors::note_progress();
            if proved { Ok(stream) } else { Err(Failure::WrongKey) }
        };
        tokio::time::timeout(LIMIT, attempt).await.map_err(io::Error::from)?
    }

    /// Answers a call as this listener, or to an [`ENQUIRER`] as `public`, and returns who the
    /// caller proved to be.
    pub(crate) async fn answer(self, public: Self, stream: &mut TcpStream) -> Result<u32, Failure> {
        stream.set_nodelay(true)?;
        let version = version_in(&read::<8>(stream).await?).ok_or(Failure::Foreign)?;
        let nonce = random()?;
        stream.write_all(&[&preamble()[..], &nonce].concat()).await?;
        if version != VERSION {
            return Err(Failure::Version(version));
        }
        let caller = stream.read_u32_le().await?;
        let identity = if caller == ENQUIRER { public } else { self };
        let [theirs, ours] = identity.proofs(caller, [read(stream).await?, nonce]);
        let proved = theirs == read::<32>(stream).await?;
        stream.write_all(if proved { ours.as_bytes() } else { &[0; 32] }).await?;
        if proved { Ok(caller) } else { Err(Failure::WrongKey) }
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

/// Repeats `attempt`, with pauses that grow, until it succeeds or the listener at `address` is shown
/// to be gone.
pub(crate) async fn persist<T, Attempt: Future<Output = Result<T, Failure>>>(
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
