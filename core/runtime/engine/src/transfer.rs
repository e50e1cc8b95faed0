//! Sends and receives, and the rules by which hosts and devices alike match and split them.

use oxccl_abi::DataType;
use oxccl_link::RawBuf;

/// Tags have this many bits.
pub const TAG_BITS: u32 = 40;

/// A send or a receive. Its buffer's lifetime is erased: see
/// [`Engine::submit_transfer`](crate::Engine::submit_transfer).
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Whether it is a send.
    pub sends: bool,
    /// The other rank, which may be this one.
    pub peer: usize,
    /// The tag.
    pub tag: u64,
    /// The type of an element.
    pub data_type: DataType,
    /// Bytes in an element.
    pub element_size: usize,
    /// The buffer, which a send only reads.
    pub buffer: RawBuf,
}

impl Transfer {
    /// What this transfer must agree on with the other rank's.
    pub fn envelope(&self) -> Envelope {
        let element = u64::from(self.data_type.code()) << 16 | self.element_size as u64 & 0xffff;
        Envelope { signature: self.tag << (64 - TAG_BITS) | element, bytes: self.buffer.size() }
    }

    /// Splits the transfer into pieces of `piece_bytes`, and a last piece that is shorter or empty.
    /// So two messages of different lengths differ in some piece.
    pub fn pieces(self, piece_bytes: usize) -> impl Iterator<Item = Self> {
        (0..=self.buffer.size()).step_by(piece_bytes).map(move |start| {
            let rest = self.buffer.skip(start);
            Self { buffer: rest.first(rest.size().min(piece_bytes)), ..self }
        })
    }
}

/// What a send and its receive must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The tag, then 8 bits of type, then the low 16 bits of the element's size.
    pub signature: u64,
    /// The length of the message.
    pub bytes: usize,
}

impl Envelope {
    pub(crate) fn tag(&self) -> u64 {
        self.signature >> (64 - TAG_BITS)
    }

    pub(crate) fn element(&self) -> (DataType, u64) {
        (DataType::from_code((self.signature >> 16) as u8), self.signature & 0xffff)
    }
}
