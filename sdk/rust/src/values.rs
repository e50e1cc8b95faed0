//! Collectives on serde values, whose size may differ from rank to rank.
//!
//! A fixed-size header goes first, with the value's length and its first bytes. The rest, the tail,
//! follows only if the value is longer.

use std::io;

use bytemuck::{Pod, Zeroable};
use oxccl_os::{Limit, check_memory, reserve, try_filled};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Communicator, Error, ErrorKind, Result,
    op::{Receive, Send},
};

/// The most bytes that a value may take.
const MAX_VALUE: usize = 1 << 30;

/// The tag for the tail of a gathered value. Every user tag is smaller.
const TAIL_TAG: u64 = 1 << u32::BITS;
const _: () = assert!(TAIL_TAG < 1 << oxccl_engine::TAG_BITS);

const INLINE_BYTES: usize = 27;

/// A value of this size or more is deserialised only if there is memory for twice its size.
/// `Deserialize` aborts the process if it cannot allocate, and a vector grows by doubling.
const CHECKED_FROM: usize = 256 << 10;

/// What the bytes after a header hold.
mod contents {
    pub(super) const VALUE: u8 = 0;
    /// The error message of a failed serialisation.
    pub(super) const ERROR: u8 = 1;
    /// The description of a resource limit that serialisation reached.
    pub(super) const LIMIT: u8 = 2;
}

/// The most ranks for which the root gathers the headers on its stack.
const MAX_RANKS_ON_STACK: usize = 16;

/// The length and first bytes of a value. Together with a frame header it fills a cache line. A
/// value that fits inline costs one call and no allocation.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ValueHeader {
    len: u32,
    /// One of [`contents`].
    contents: u8,
    start: [u8; INLINE_BYTES],
}

struct EncodedValue {
    header: ValueHeader,
    /// All the bytes, unless they fit in the header.
    long: Vec<u8>,
    /// Why writing stopped, if it did.
    overflow: Option<Overflow>,
}

#[derive(Clone, Copy)]
enum Overflow {
    /// The value has over [`MAX_VALUE`] bytes.
    TooLarge,
    Exhausted(Limit),
}

impl io::Write for EncodedValue {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let len = self.header.len as usize;
        let Some(room) = self.header.start.get_mut(len..len + bytes.len()) else {
            return self.spill(bytes).map_err(|overflow| {
                self.overflow = Some(overflow);
                io::ErrorKind::OutOfMemory.into()
            });
        };
        room.copy_from_slice(bytes);
        self.header.len += bytes.len() as u32;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl EncodedValue {
    #[inline]
    fn empty() -> Self {
        Self { header: ValueHeader::zeroed(), long: Vec::new(), overflow: None }
    }

    #[inline]
    fn encode(value: &impl Serialize) -> Self {
        let mut encoded = Self::empty();
        match (rmp_serde::encode::write_named(&mut encoded, value), encoded.overflow) {
            (Ok(()), None) => encoded,
            (_, Some(Overflow::TooLarge)) => Self::error_text(
                contents::ERROR,
                &format_args!("it takes more than the limit of {MAX_VALUE} bytes"),
            ),
            (_, Some(Overflow::Exhausted(limit))) => Self::error_text(contents::LIMIT, &limit),
            (Err(why), None) => Self::error_text(contents::ERROR, &why),
        }
    }

    #[cold]
    fn error_text(contents: u8, why: &dyn std::fmt::Display) -> Self {
        let mut encoded = Self::empty();
        // If there is no memory even for the message, the peers only learn that there is no value.
        if io::Write::write_fmt(&mut encoded, format_args!("{why}")).is_err() {
            encoded = Self::empty();
        }
        encoded.header.contents = contents;
        encoded
    }

    /// Appends bytes that do not fit in the header.
    fn spill(&mut self, bytes: &[u8]) -> std::result::Result<(), Overflow> {
        self.overflow.map_or(Ok(()), Err)?;
        let len = self.header.len as usize + bytes.len();
        if len > MAX_VALUE {
            return Err(Overflow::TooLarge);
        }
        let more = len - self.long.len();
        reserve(&mut self.long, more).map_err(Overflow::Exhausted)?;
        if self.long.is_empty() {
            self.long.extend_from_slice(&self.header.start[..self.header.len as usize]);
            self.long.extend_from_slice(bytes);
            self.header.start.copy_from_slice(&self.long[..INLINE_BYTES]);
        } else {
            self.long.extend_from_slice(bytes);
        }
        self.header.len = len as u32;
        Ok(())
    }

    /// Allocates room for `rank`'s value, given its `header`. `exhausted` builds the error if there
    /// is not enough memory.
    #[inline]
    fn allocate_for(
        header: ValueHeader,
        rank: usize,
        exhausted: impl FnOnce(&str, Limit) -> Error,
    ) -> Result<Self> {
        let len = header.len as usize;
        let mut long = Vec::new();
        if len > MAX_VALUE {
            return Err(value_error(
                rank,
                format!("claims {len} bytes, and the limit is {MAX_VALUE}"),
            ));
        }
        if len > INLINE_BYTES {
            let action = || format!("allocate {len} bytes for rank {rank}'s value");
            long = try_filled(0, len).map_err(|limit| exhausted(&action(), limit))?;
            long[..INLINE_BYTES].copy_from_slice(&header.start);
        }
        Ok(Self { header, long, overflow: None })
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        self.header.start.get(..self.header.len as usize).unwrap_or(&self.long)
    }

    #[inline]
    fn tail(&mut self) -> Option<&mut [u8]> {
        self.long.get_mut(INLINE_BYTES..)
    }

    #[inline]
    fn check(&self, rank: usize) -> Result<()> {
        let error_text =
            || format!("cannot be serialised: {}", String::from_utf8_lossy(self.bytes()));
        match self.header.contents {
            contents::VALUE => Ok(()),
            contents::LIMIT => Err(no_memory(rank, error_text()).with_rank(rank)),
            _ => Err(value_error(rank, error_text())),
        }
    }

    #[inline]
    fn decode<V: DeserializeOwned>(&self, rank: usize) -> Result<V> {
        self.check(rank)?;
        if self.long.len() >= CHECKED_FROM {
            check_memory(2 * self.long.len())
                .map_err(|limit| no_memory(rank, format!("cannot be read back: {limit}")))?;
        }
        let wanted = std::any::type_name::<V>();
        rmp_serde::from_slice(self.bytes())
            .map_err(|e| value_error(rank, format!("is not a valid {wanted}: {e}")))
    }
}

#[cold]
fn value_error(rank: usize, why: String) -> Error {
    Error::new(ErrorKind::Value, format!("rank {rank}'s value {why}")).with_rank(rank)
}

#[cold]
fn no_memory(rank: usize, why: String) -> Error {
    Error::new(ErrorKind::Exhausted, format!("rank {rank}'s value {why}"))
}

/// Collectives on serde values of up to 1 GiB each. If a value cannot be serialised or
/// deserialised, the ranks that send or receive it get an error, and the communicator stays usable.
/// A rank that has no memory to receive a value fails the communicator.
impl Communicator {
    /// Gives every rank a copy of `root`'s value. Other ranks' values are ignored.
    pub fn broadcast_value<V>(&self, value: Option<&V>, root: usize) -> Result<V>
    where
        V: Serialize + DeserializeOwned,
    {
        let mut own = None;
        if self.rank() == root {
            own = Some(EncodedValue::encode(
                value.ok_or_else(|| Error::invalid("broadcast_value: the root gave no value"))?,
            ));
        }
        let mut header = [own.as_ref().map_or(ValueHeader::zeroed(), |own| own.header)];
        self.broadcast_in_place(&mut header, root)?;
        let mut encoded = own.map_or_else(|| self.allocate_value(header[0], root), Ok)?;
        if let Some(tail) = encoded.tail() {
            self.broadcast_in_place(tail, root)?;
        }
        encoded.decode(root)
    }

    /// Gives `root` every rank's value, in rank order, and the other ranks `None`.
    pub fn gather_values<V>(&self, value: &V, root: usize) -> Result<Option<Vec<V>>>
    where
        V: Serialize + DeserializeOwned,
    {
        let mut values = Vec::new();
        self.collect_values(value, root, |value| values.push(value))?;
        Ok((self.rank() == root).then_some(values))
    }

    /// Gives `root` every rank's value folded from left to right, and the other ranks `None`.
    /// Only `root` runs `combine`.
    pub fn reduce_values<V>(
        &self,
        value: &V,
        mut combine: impl FnMut(V, V) -> V,
        root: usize,
    ) -> Result<Option<V>>
    where
        V: Serialize + DeserializeOwned,
    {
        let mut folded = None;
        self.collect_values(value, root, |next| {
            folded = Some(match folded.take() {
                Some(earlier) => combine(earlier, next),
                None => next,
            });
        })?;
        Ok(folded)
    }

    #[inline]
    fn allocate_value(&self, header: ValueHeader, rank: usize) -> Result<EncodedValue> {
        EncodedValue::allocate_for(header, rank, |action, limit| self.fail_exhausted(action, limit))
    }

    /// On `root`, passes every rank's value to `take`, in rank order.
    fn collect_values<V>(&self, value: &V, root: usize, mut take: impl FnMut(V)) -> Result<()>
    where
        V: Serialize + DeserializeOwned,
    {
        let mut own = EncodedValue::encode(value);
        if self.rank() != root {
            self.gather(&[own.header], &mut [], root)?;
            own.tail().map_or(Ok(()), |tail| self.run(Send::new(&*tail, root, TAIL_TAG)))?;
            return own.check(self.rank());
        }
        let (mut few, mut many);
        let headers = if self.size() <= MAX_RANKS_ON_STACK {
            few = [ValueHeader::zeroed(); MAX_RANKS_ON_STACK];
            &mut few[..self.size()]
        } else {
            many = vec![ValueHeader::zeroed(); self.size()];
            &mut many[..]
        };
        // Gather in place: the root decodes its own value directly, so its header is not needed.
        self.gather_in_place(headers, root)?;
        // Keep receiving after a bad value, or the remaining ranks would wait for ever.
        let mut outcome = Ok(());
        for (rank, &header) in headers.iter().enumerate() {
            let decoded = if rank == root {
                own.decode(rank)
            } else {
                let mut theirs = self.allocate_value(header, rank)?;
                theirs
                    .tail()
                    .map_or(Ok(()), |tail| self.run(Receive::new(tail, rank, TAIL_TAG)))?;
                theirs.decode(rank)
            };
            outcome = outcome.and(decoded).map(&mut take);
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_over_the_limit_is_refused_before_room_is_made() {
        for len in [MAX_VALUE as u32 + 1, u32::MAX] {
            let error = EncodedValue::allocate_for(
                ValueHeader { len, ..ValueHeader::zeroed() },
                3,
                |_, _| unreachable!(),
            )
            .err()
            .unwrap();
            let text = format!("rank 3's value claims {len} bytes, and the limit is 1073741824");
            assert_eq!(error.to_string(), text);
        }
    }
}
