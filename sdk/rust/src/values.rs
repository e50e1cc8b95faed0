//! Collectives on serde values, whose size may differ from rank to rank.

use std::io;

use bytemuck::{Pod, Zeroable};
use oxccl_os::{Limit, check_memory, reserve, try_filled};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Communicator, Error, ErrorKind, Result,
    op::{Receive, Send},
};

/// The most bytes that a value may take.
const LARGEST_VALUE: usize = 1 << 30;

/// The tag of the rest of a gathered value. Users' tags are all below it.
const TAIL_TAG: u64 = 1 << u32::BITS;
const _: () = assert!(TAIL_TAG < 1 << oxccl_engine::TAG_BITS);

const HEAD_BYTES: usize = 27;

/// From this many bytes up, a value is read back only if there is memory for twice its bytes. A
/// type's own `Deserialize` aborts the process if it cannot allocate, and a vector grows by
/// doubling.
const CHECKED_FROM: usize = 256 << 10;

/// What a value's bytes are.
mod contents {
    pub(super) const VALUE: u8 = 0;
    /// The text of why it could not be serialised.
    pub(super) const EXCUSE: u8 = 1;
    /// The text of the limit that its bytes met.
    pub(super) const LIMIT: u8 = 2;
}

/// The most ranks whose heads a root gathers on its stack.
const FEW_RANKS: usize = 16;

/// The start of a value. With a frame's header it fills a cache line, and a value that fits in it
/// costs one call and no allocation.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    len: u32,
    /// One of [`contents`].
    contents: u8,
    start: [u8; HEAD_BYTES],
}

struct Encoded {
    head: Head,
    /// All the bytes, unless they fit in the head.
    long: Vec<u8>,
    /// Why writing has stopped, if it has.
    overflow: Option<Overflow>,
}

#[derive(Clone, Copy)]
enum Overflow {
    /// The value has over [`LARGEST_VALUE`] bytes.
    TooLarge,
    Exhausted(Limit),
}

impl io::Write for Encoded {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let len = self.head.len as usize;
        let Some(room) = self.head.start.get_mut(len..len + bytes.len()) else {
            return self.spill(bytes).map_err(|overflow| {
                self.overflow = Some(overflow);
                io::ErrorKind::OutOfMemory.into()
            });
        };
        room.copy_from_slice(bytes);
        self.head.len += bytes.len() as u32;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Encoded {
    #[inline]
    fn empty() -> Self {
        Self { head: Head::zeroed(), long: Vec::new(), overflow: None }
    }

    #[inline]
    fn of(value: &impl Serialize) -> Self {
        let mut encoded = Self::empty();
        match (rmp_serde::encode::write_named(&mut encoded, value), encoded.overflow) {
            (Ok(()), None) => encoded,
            (_, Some(Overflow::TooLarge)) => Self::excuse(
                contents::EXCUSE,
                &format_args!("it takes more than the limit of {LARGEST_VALUE} bytes"),
            ),
            (_, Some(Overflow::Exhausted(limit))) => Self::excuse(contents::LIMIT, &limit),
            (Err(why), None) => Self::excuse(contents::EXCUSE, &why),
        }
    }

    #[cold]
    fn excuse(contents: u8, why: &dyn std::fmt::Display) -> Self {
        let mut encoded = Self::empty();
        // With no memory even for the text, the peers learn only that there is no value.
        if io::Write::write_fmt(&mut encoded, format_args!("{why}")).is_err() {
            encoded = Self::empty();
        }
        encoded.head.contents = contents;
        encoded
    }

    /// Appends bytes that the head has no room for.
    fn spill(&mut self, bytes: &[u8]) -> std::result::Result<(), Overflow> {
        self.overflow.map_or(Ok(()), Err)?;
        let len = self.head.len as usize + bytes.len();
        if len > LARGEST_VALUE {
            return Err(Overflow::TooLarge);
        }
        let more = len - self.long.len();
        reserve(&mut self.long, more).map_err(Overflow::Exhausted)?;
        if self.long.is_empty() {
            self.long.extend_from_slice(&self.head.start[..self.head.len as usize]);
            self.long.extend_from_slice(bytes);
            self.head.start.copy_from_slice(&self.long[..HEAD_BYTES]);
        } else {
            self.long.extend_from_slice(bytes);
        }
        self.head.len = len as u32;
        Ok(())
    }

    /// Room for `rank`'s value, which `head` starts. If there is no memory for it, `exhausted`
    /// gives the error.
    #[inline]
    fn starting(
        head: Head,
        rank: usize,
        exhausted: impl FnOnce(&str, Limit) -> Error,
    ) -> Result<Self> {
        let (len, mut long) = (head.len as usize, Vec::new());
        if len > LARGEST_VALUE {
            return Err(unusable(
                rank,
                format!("claims {len} bytes, and the limit is {LARGEST_VALUE}"),
            ));
        }
        if len > HEAD_BYTES {
            let action = || format!("allocate {len} bytes for rank {rank}'s value");
            long = try_filled(0, len).map_err(|limit| exhausted(&action(), limit))?;
            long[..HEAD_BYTES].copy_from_slice(&head.start);
        }
        Ok(Self { head, long, overflow: None })
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        self.head.start.get(..self.head.len as usize).unwrap_or(&self.long)
    }

    #[inline]
    fn tail(&mut self) -> Option<&mut [u8]> {
        self.long.get_mut(HEAD_BYTES..)
    }

    #[inline]
    fn check(&self, rank: usize) -> Result<()> {
        let excuse = || format!("cannot be serialised: {}", String::from_utf8_lossy(self.bytes()));
        match self.head.contents {
            contents::VALUE => Ok(()),
            contents::LIMIT => Err(no_memory(rank, excuse()).with_rank(rank)),
            _ => Err(unusable(rank, excuse())),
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
            .map_err(|e| unusable(rank, format!("is no {wanted}: {e}")))
    }
}

#[cold]
fn unusable(rank: usize, why: String) -> Error {
    Error::new(ErrorKind::Value, format!("rank {rank}'s value {why}")).with_rank(rank)
}

#[cold]
fn no_memory(rank: usize, why: String) -> Error {
    Error::new(ErrorKind::Exhausted, format!("rank {rank}'s value {why}"))
}

/// Collectives on serde values of up to 1 GiB each. A value that cannot be serialised or read
/// back is an error on the ranks that have it or want it, and the communicator carries on. A rank
/// that has no memory to receive a value fails the communicator.
impl Communicator {
    /// Gives every rank a copy of `root`'s value. Other ranks' values are ignored.
    pub fn broadcast_value<V>(&self, value: Option<&V>, root: usize) -> Result<V>
    where
        V: Serialize + DeserializeOwned,
    {
        let mut own = None;
        if self.rank() == root {
            own = Some(Encoded::of(
                value.ok_or_else(|| Error::invalid("broadcast_value: the root gave no value"))?,
            ));
        }
        let mut head = [own.as_ref().map_or(Head::zeroed(), |own| own.head)];
        self.broadcast_in_place(&mut head, root)?;
        let mut encoded = own.map_or_else(|| self.room_for(head[0], root), Ok)?;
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
    fn room_for(&self, head: Head, rank: usize) -> Result<Encoded> {
        Encoded::starting(head, rank, |action, limit| self.exhaust(action, limit))
    }

    /// On `root`, gives `take` every rank's value in turn.
    fn collect_values<V>(&self, value: &V, root: usize, mut take: impl FnMut(V)) -> Result<()>
    where
        V: Serialize + DeserializeOwned,
    {
        let mut own = Encoded::of(value);
        if self.rank() != root {
            self.gather(&[own.head], &mut [], root)?;
            own.tail().map_or(Ok(()), |tail| self.run(Send::new(&*tail, root, TAIL_TAG)))?;
            return own.check(self.rank());
        }
        let (mut few, mut many);
        let heads = if self.size() <= FEW_RANKS {
            few = [Head::zeroed(); FEW_RANKS];
            &mut few[..self.size()]
        } else {
            many = vec![Head::zeroed(); self.size()];
            &mut many[..]
        };
        // The root reads its own value where it is, so nothing need copy that.
        self.gather_in_place(heads, root)?;
        // After a bad value the rest are still received, or their ranks would wait for ever.
        let mut outcome = Ok(());
        for (rank, &head) in heads.iter().enumerate() {
            let decoded = if rank == root {
                own.decode(rank)
            } else {
                let mut theirs = self.room_for(head, rank)?;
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
        for len in [LARGEST_VALUE as u32 + 1, u32::MAX] {
            let error = Encoded::starting(Head { len, ..Head::zeroed() }, 3, |_, _| unreachable!())
                .err()
                .unwrap();
            let text = format!("rank 3's value claims {len} bytes, and the limit is 1073741824");
            assert_eq!(error.to_string(), text);
        }
    }
}
