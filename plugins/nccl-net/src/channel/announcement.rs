//! The message with which a sender describes its next chunks.

use oxccl_sdk::{Error, Result};

use super::{WINDOW, staging::CHUNK_BYTES};

/// A part of a message, which travels in one transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chunk {
    pub(super) size: usize,
    /// Whether it ends its message.
    pub(super) is_last: bool,
}

const IS_LAST: u32 = 1 << 31;

/// The number of chunks, and then a word for each. With no chunks, it says that the sender closes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Announcement {
    count: u32,
    words: [u32; WINDOW],
}

impl Announcement {
    pub(super) fn push(&mut self, Chunk { size, is_last }: Chunk) {
        self.words[self.count as usize] = size as u32 | if is_last { IS_LAST } else { 0 };
        self.count += 1;
    }

    pub(super) fn is_closing(&self) -> bool {
        self.count == 0
    }

    /// The chunks of an announcement that has been received.
    pub(super) fn chunks(&self) -> Result<impl Iterator<Item = Chunk>> {
        let chunk =
            |word: &u32| Chunk { size: (word & !IS_LAST) as usize, is_last: word & IS_LAST != 0 };
        let words = self.words.get(..self.count as usize);
        let words = words.filter(|words| words.iter().all(|word| chunk(word).size <= CHUNK_BYTES));
        Ok(words.ok_or_else(|| Error::new("an announcement arrived damaged"))?.iter().map(chunk))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_come_back_unless_the_announcement_is_damaged() {
        let chunks =
            [Chunk { size: CHUNK_BYTES, is_last: false }, Chunk { size: 0, is_last: true }];
        let mut announcement = Announcement::default();
        chunks.into_iter().for_each(|chunk| announcement.push(chunk));
        assert_eq!(Vec::from_iter(announcement.chunks().unwrap()), chunks);
        assert!(Announcement { count: WINDOW as u32 + 1, ..announcement }.chunks().is_err());
        announcement.words[0] += 1;
        assert!(announcement.chunks().is_err());
    }
}
