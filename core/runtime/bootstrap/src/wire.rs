//! Frames: a little-endian 32-bit length, then that many bytes of postcard.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Changes whenever anything on the wire does.
pub(crate) const VERSION: u16 = 4;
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

/// Takes one frame off the front of `input`, if the whole of it is there, and returns its body.
pub(crate) fn take_body<'a>(input: &mut &'a [u8], limit: usize) -> io::Result<Option<&'a [u8]>> {
    let Some((length, rest)) = input.split_first_chunk() else { return Ok(None) };
    let length = checked(u32::from_le_bytes(*length), limit)?;
    let Some((body, rest)) = rest.split_at_checked(length) else { return Ok(None) };
    *input = rest;
    Ok(Some(body))
}

/// As [`take_body`], and decodes the body.
pub(crate) fn take<T: DeserializeOwned>(input: &mut &[u8]) -> io::Result<Option<T>> {
    take_body(input, MAX_FRAME)?.map(decode).transpose()
}

fn checked(length: u32, limit: usize) -> io::Result<usize> {
    match length as usize {
        length if length <= limit => Ok(length),
        _ => Err(io::Error::other(format!("a frame of {length} bytes is over the limit {limit}"))),
    }
}
