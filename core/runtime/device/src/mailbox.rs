//! How a rank asks a peer in another process to map one of its buffers, or to unmap it.
//!
//! Each of the two has a page of shared memory that only it writes. A page holds its owner's latest
//! request and latest answer, each behind a serial number. A rank has one request open at a time.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use oxccl_abi::Handle;
use rustix::thread::futex;

use crate::{flag::PinnedWords, shutdown::LocalPeer};

/// Where in a page each field is. The region's token and the shutdown stage come first.
const DOORBELL_AT: usize = 64;
const REQUEST_SERIAL_AT: usize = 128;
const ANSWER_SERIAL_AT: usize = 136;
const ANSWER_AT: usize = 144;
const BUFFER_ID_AT: usize = 152;
const WANTS_MAP_AT: usize = 160;
const HANDLE_AT: usize = 168;

/// The bytes of a page that a mailbox and what precedes it take.
pub(crate) const MAILBOX_END: usize = HANDLE_AT + size_of::<Handle>();

type HandleWords = [u64; size_of::<Handle>() / size_of::<u64>()];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// The buffer's id in its owner's process.
    pub(crate) id: u64,
    /// The handle to map, or `None` to unmap the buffer.
    pub(crate) handle: Option<Handle>,
}

/// Wakes the thread that serves a rank's mailboxes. It is a futex in the first page of the rank's
/// region, and is the only word there that peers write.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell(PinnedWords);

impl Doorbell {
    pub(crate) fn in_page(first_page: PinnedWords) -> Self {
        Self(first_page.add(DOORBELL_AT))
    }

    pub(crate) fn rings(self) -> u32 {
        self.0.futex().load(SeqCst)
    }

    pub(crate) fn ring(self) {
        self.0.futex().fetch_add(1, SeqCst);
        let _ = futex::wake(self.0.futex(), futex::Flags::empty(), 1);
    }

    /// Sleeps until there have been more than `rings`, or for `limit`. It may also return early.
    pub(crate) fn wait(self, rings: u32, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| futex::Timespec::try_from(limit).ok());
        let _ = futex::wait(self.0.futex(), futex::Flags::empty(), rings, limit.as_ref());
    }
}

impl LocalPeer {
    /// Makes a request. The one before must have been answered.
    pub(crate) fn ask(&self, Request { id, handle }: Request) {
        let words: HandleWords = handle.map_or([0; _], |it| bytemuck::pod_read_unaligned(&it.0));
        for (index, word) in words.into_iter().enumerate() {
            self.own.add(HANDLE_AT + index * size_of::<u64>()).store(word);
        }
        self.own.add(BUFFER_ID_AT).store(id);
        self.own.add(WANTS_MAP_AT).store(handle.is_some().into());
        let serial = self.own.add(REQUEST_SERIAL_AT);
        serial.store(serial.op() + 1);
        Doorbell::in_page(self.first_page).ring();
    }

    /// The answer to this rank's latest request, once there is one.
    pub(crate) fn answer(&self) -> Option<u64> {
        let is_answered =
            self.theirs.add(ANSWER_SERIAL_AT).op() == self.own.add(REQUEST_SERIAL_AT).op();
        is_answered.then(|| self.theirs.add(ANSWER_AT).op())
    }

    /// The peer's request, if this rank has yet to answer it.
    pub(crate) fn request(&self) -> Option<Request> {
        if self.theirs.add(REQUEST_SERIAL_AT).op() == self.own.add(ANSWER_SERIAL_AT).op() {
            return None;
        }
        let words: HandleWords =
            std::array::from_fn(|index| self.theirs.add(HANDLE_AT + index * size_of::<u64>()).op());
        let handle = Handle(bytemuck::bytes_of(&words).try_into().expect("the sizes are equal"));
        let wants_map = self.theirs.add(WANTS_MAP_AT).op() != 0;
        Some(Request {
            id: self.theirs.add(BUFFER_ID_AT).op(),
            handle: wants_map.then_some(handle),
        })
    }

    /// Answers the peer's request with this rank's address of the buffer, or 0 if it has none.
    pub(crate) fn reply(&self, address: u64) {
        self.own.add(ANSWER_AT).store(address);
        let serial = self.own.add(ANSWER_SERIAL_AT);
        serial.store(serial.op() + 1);
        Doorbell::in_page(self.first_page).ring();
    }
}
