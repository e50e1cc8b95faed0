//! Messages of known size, in one direction, over a plugin's connection.
//!
//! `test` should report each message's size, but NCCL does not rely on that, so some plugins do not
//! report it. A connection therefore starts with a handshake of two words. The sender checks
//! whether `test` reports the size of the first word. The second word says whether the sender will
//! announce each message's size in a separate message. The receiver posts a larger buffer for the
//! first word, to check that `test` reports the message's size and not the buffer's.

use std::{collections::VecDeque, ptr::null_mut};

use oxccl_sdk::{Error, MemoryKind, NET_QUEUE, NetBuffer, ReceiveBuffer, Result, SendBuffer};
use rustix::{
    mm::{self, MapFlags, ProtFlags},
    param::page_size,
};

use crate::comm::{Completed, NetComm};

const WORD: usize = size_of::<u64>();

/// Registered memory for the handshake and for size announcements. The plugin may be using it at
/// any time. It is a page of its own, because a forked child may lack a registered page.
struct ControlWords(*mut [u64; NET_QUEUE]);

// SAFETY: the value owns the mapping behind its raw pointer.
unsafe impl Send for ControlWords {}

impl ControlWords {
    fn new() -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses where the new page goes.
        let page =
            unsafe { mm::mmap_anonymous(null_mut(), page_size(), access, MapFlags::PRIVATE) };
        let page = page.map_err(|error| Error::new(format!("cannot map a page: {error}")))?;
        Ok(Self(page.cast()))
    }
}

impl Drop for ControlWords {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made.
        let _ = unsafe { mm::munmap(self.0.cast(), page_size()) };
    }
}

pub(crate) struct SizedChannel {
    /// Declared first, so that it is closed before the memory that it may be using is freed.
    pub(crate) comm: NetComm,
    words: ControlWords,
    words_key: u64,
    /// How many words have been posted. Words are used round-robin.
    words_posted: usize,
    message_limit: usize,
    /// Whether `test` reported the size of the first word on this side.
    has_sizes: bool,
    announces: bool,
    /// Whether the oldest message's announcement has completed.
    is_announced: bool,
    sends: VecDeque<SendBuffer>,
    receives: VecDeque<ReceiveBuffer>,
}

impl SizedChannel {
    /// Starts the handshake.
    pub(crate) fn open(comm: NetComm, message_limit: usize) -> Result<Self> {
        let (sends, receives) = Default::default();
        let mut channel = Self {
            comm,
            words: ControlWords::new()?,
            words_key: 0,
            words_posted: 1,
            message_limit,
            has_sizes: false,
            announces: false,
            is_announced: false,
            sends,
            receives,
        };
        let all = NetBuffer { size: page_size(), ..channel.word(0) };
        // SAFETY: the field order frees the words after the connection is closed.
        channel.words_key = unsafe { channel.comm.register(all, None) }?;
        let size = if channel.comm.sends { WORD } else { 2 * WORD };
        let first = NetBuffer { size, ..channel.word(0) };
        // SAFETY: the words are registered, and no other is posted until this has completed.
        unsafe { channel.comm.post(first) }?;
        Ok(channel)
    }

    /// Progresses the handshake. Returns true once it has finished.
    pub(crate) fn handshake(&mut self) -> Result<bool> {
        let Some(Completed(size)) = self.comm.poll()? else { return Ok(false) };
        if self.words_posted == 1 {
            self.has_sizes = size == Some(WORD);
            self.post_word(u64::from(!self.has_sizes))?;
            return Ok(false);
        }
        self.announces = self.last_word() != 0;
        if !self.announces && !self.has_sizes {
            return Err(Error::new("its `test` reports the size of a send, but not of a receive"));
        }
        Ok(true)
    }

    fn word(&self, number: usize) -> NetBuffer {
        let address = self.words.0.cast::<u64>().wrapping_add(number % NET_QUEUE).cast();
        NetBuffer { address, size: WORD, kind: MemoryKind::HOST, key: self.words_key }
    }

    /// Sends `value`, or posts a receive for a word.
    fn post_word(&mut self, value: u64) -> Result<()> {
        let word = self.word(self.words_posted);
        self.words_posted += 1;
        // SAFETY: each outstanding message uses at most one word, so this word is free.
        unsafe {
            word.address.cast::<u64>().write(value);
            self.comm.post(word)
        }
    }

    /// The word that was posted last, which must have completed.
    fn last_word(&self) -> u64 {
        // SAFETY: the words are initialised, and this word's transfer has completed.
        unsafe { self.word(self.words_posted - 1).address.cast::<u64>().read() }
    }

    /// Posts a buffer that is in `sends` or `receives`.
    fn post(&mut self, buffer: NetBuffer) -> Result<()> {
        // An empty buffer may have no address, but plugins still require a registered one.
        let buffer = if buffer.size == 0 { NetBuffer { size: 0, ..self.word(0) } } else { buffer };
        // SAFETY: the runtime registered the buffer, and keeps it valid until it is returned.
        unsafe { self.comm.post(buffer) }
    }

    fn check_can_post(&self, sends: bool, outstanding: usize) -> Result<()> {
        if sends != self.comm.sends {
            return Err(Error::new(
                "a connection carries messages only from the side that made it",
            ));
        }
        let full = || Error::new(format!("more than {NET_QUEUE} messages are outstanding"));
        (outstanding < NET_QUEUE).then_some(()).ok_or_else(full)
    }

    pub(crate) fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        let raw @ NetBuffer { size, .. } = buffer.raw();
        let limit = self.message_limit;
        self.check_can_post(true, self.sends.len())?;
        if size > limit {
            return Err(Error::new(format!("{size} bytes exceed its largest message, of {limit}")));
        }
        self.sends.push_back(buffer);
        if self.announces {
            self.post_word(size as u64)?;
        }
        self.post(raw)
    }

    pub(crate) fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        while !self.sends.is_empty() && self.comm.poll()?.is_some() {
            self.is_announced = self.announces && !self.is_announced;
            if !self.is_announced {
                return Ok(self.sends.pop_front());
            }
        }
        Ok(None)
    }

    pub(crate) fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        let raw = buffer.raw();
        self.check_can_post(false, self.receives.len())?;
        self.receives.push_back(buffer);
        match self.receives.len() {
            _ if !self.announces => {
                self.post(NetBuffer { size: raw.size.min(self.message_limit), ..raw })
            }
            1 => self.post_word(0),
            _ => Ok(()),
        }
    }

    pub(crate) fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        while let Some(storage) = self.receives.front().map(ReceiveBuffer::raw)
            && let Some(Completed(reported)) = self.comm.poll()?
        {
            let size = if self.announces { Some(self.last_word() as usize) } else { reported };
            let size = size.ok_or_else(|| Error::new("its test gave no size for a receive"))?;
            if size > storage.size {
                return Err(Error::new(format!(
                    "received a message of {size} bytes, and the buffer holds only {}",
                    storage.size
                )));
            }
            self.is_announced = self.announces && !self.is_announced;
            if self.is_announced {
                self.post(NetBuffer { size, ..storage })?;
                continue;
            }
            let filled = self.receives.pop_front();
            if self.announces && !self.receives.is_empty() {
                self.post_word(0)?;
            }
            return Ok(filled.map(|buffer| (buffer, size)));
        }
        Ok(None)
    }
}
