//! Frames: a little-endian 32-bit length, then that many bytes of postcard.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

/// Changes whenever anything on the wire does.
pub(crate) const VERSION: u16 = 3;
/// The longest message or announcement.
pub(crate) const MAX_MESSAGE: usize = 64 << 10;
/// The longest frame, a rank table aside.
pub(crate) const MAX_FRAME: usize = MAX_MESSAGE + 1024;

pub(crate) fn body(value: &impl Serialize) -> Vec<u8> {
    // Postcard fails only on sequences of unknown length, and no message holds one.
    postcard::to_stdvec(value).unwrap_or_default()
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let body = body(value);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(io::Error::other)
}

/// Reads the body of one frame, and not a byte more.
pub(crate) async fn read(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let mut body = vec![0; checked(stream.read_u32_le().await?, limit)?];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

/// Takes one frame off the front of `input`, if the whole of it is there.
pub(crate) fn take<T: DeserializeOwned>(input: &mut &[u8]) -> io::Result<Option<T>> {
    let Some((length, rest)) = input.split_first_chunk() else { return Ok(None) };
    let length = checked(u32::from_le_bytes(*length), MAX_FRAME)?;
    let Some((body, rest)) = rest.split_at_checked(length) else { return Ok(None) };
    *input = rest;
    decode(body).map(Some)
}

fn checked(length: u32, limit: usize) -> io::Result<usize> {
    match length as usize {
        length if length <= limit => Ok(length),
        _ => Err(io::Error::other(format!("a frame of {length} bytes is over the limit {limit}"))),
    }
}
