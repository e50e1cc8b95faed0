//! The arguments of a call that all ranks must agree on, and their hash, the call's signature.

use std::{fmt, sync::OnceLock};

use oxccl_abi::{Call, Collective, DataType, Protocol, ReduceOp};
use serde::{Deserialize, Serialize};

use crate::{Choice, Label};

/// Writes a labelled call in its front end's own terms.
pub type LabelWriter = fn(&CallDescription, &mut fmt::Formatter<'_>) -> fmt::Result;

/// Set by the front end, before its first labelled call.
pub static LABEL_WRITER: OnceLock<LabelWriter> = OnceLock::new();

/// Where the label starts in the word that it shares with the element size.
const LABEL_SHIFT: u32 = 24;

/// Folds `word` into `hash`, the same way in every build.
#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

/// The shared arguments of a call, packed into words so that the flight recorder can store them in
/// atomics. The words are the codes and the root, the element size and the label, the count, and a
/// hash of any uneven counts with any tuned choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallDescription(pub [u64; 4]);

impl CallDescription {
    /// Describes `call`.
    pub fn of(call: &Call<'_>) -> Self {
        let call = call.shared();
        let counts = || call.input_counts().iter().chain(call.output_counts()).map(|&n| n as u64);
        let count = call.count as u64 + counts().sum::<u64>();
        let counts_hash = u64::from(counts().fold(0, mix) as u32);
        Self([packed_kind(&call), call.element_size as u64, count, counts_hash])
    }

    /// The same call, as it runs under `choice`. The chunk sizes among which tuners choose differ in
    /// their logarithms.
    pub(crate) fn with_choice(mut self, choice: &Choice) -> Self {
        let [low, high] = (choice.algorithm as u16 + 1).to_le_bytes();
        let bytes = [low, high, choice.protocol.code(), choice.chunk_bytes.max(1).ilog2() as u8];
        self.0[3] |= u64::from(u32::from_le_bytes(bytes)) << 32;
        self
    }

    /// The algorithm's index, the protocol and the chunk size, if the description has a choice.
    pub(crate) fn choice(&self) -> Option<(usize, Protocol, u64)> {
        let [.., low, high, protocol, chunk] = self.0[3].to_le_bytes();
        let algorithm = u16::from_le_bytes([low, high]).checked_sub(1)?;
        Some((algorithm.into(), Protocol::from_code(protocol), 1_u64.checked_shl(chunk.into())?))
    }

    /// The call's arguments alone.
    pub fn without_choice(mut self) -> Self {
        self.0[3] = u64::from(self.0[3] as u32);
        self
    }

    /// The same call, with `label` in place of its label.
    pub fn labelled(mut self, label: Label) -> Self {
        self.0[1] = self.element_size() | label.to_bits() << LABEL_SHIFT;
        self
    }

    /// The call's label.
    pub fn label(&self) -> Label {
        Label::from_bits(self.0[1] >> LABEL_SHIFT)
    }

    /// The call without the parts of its label in which ranks may differ.
    pub fn shared(self) -> Self {
        self.labelled(Label { code: self.label().code, ..Label::default() })
    }

    /// The call's signature: a hash that is equal on ranks whose calls match.
    pub fn signature(&self) -> u64 {
        self.shared().hash()
    }

    /// A hash of the whole description.
    pub fn hash(&self) -> u64 {
        self.0.into_iter().fold(0, mix)
    }

    /// Which collective the call is.
    pub fn collective(&self) -> Collective {
        Collective::from_code(self.0[0] as u8)
    }

    /// The bytes in an element.
    pub fn element_size(&self) -> u64 {
        self.0[1] & ((1 << LABEL_SHIFT) - 1)
    }

    /// The root, or 0 if the collective takes none.
    pub fn root(&self) -> u64 {
        self.0[0] >> 32
    }

    /// The elements in a block, or in all blocks if they are uneven and all ranks know the counts.
    pub fn count(&self) -> u64 {
        self.0[2]
    }

    /// A short hash of uneven counts, which shows in a message that two lists differ.
    pub fn counts_hash(&self) -> u16 {
        self.0[3] as u16
    }

    /// Formats the call with its sequence number, for messages.
    pub fn numbered(&self, sequence: u64) -> String {
        format!("call {sequence}, {self}")
    }
}

/// Formats an element type, for messages.
pub fn element_name(data_type: DataType, size: u64) -> String {
    if data_type == DataType::OPAQUE {
        format!("{size}-byte {data_type}")
    } else {
        data_type.to_string()
    }
}

impl fmt::Display for CallDescription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(write) = LABEL_WRITER.get().filter(|_| self.label().code != 0) {
            return write(self, f);
        }
        let (collective, count) = (self.collective(), self.count());
        let [_, data_type, op, ..] = self.0[0].to_le_bytes();
        if collective == Collective::BARRIER {
            return write!(f, "{collective}");
        }
        let element = element_name(DataType::from_code(data_type), self.element_size());
        write!(f, "{collective}({element}")?;
        if !collective.is_uneven() {
            write!(f, ", count {count}")?;
        } else if collective.counts_are_shared() {
            write!(f, ", counts that sum to {count} and hash to {:04x}", self.counts_hash())?;
        }
        if collective.reduces() {
            write!(f, ", {}", ReduceOp::from_code(op))?;
        }
        if collective.is_rooted() {
            write!(f, ", root {}", self.root())?;
        }
        f.write_str(")")
    }
}

/// Packs a call's collective, type and operator into the low three bytes of a word, and its root
/// into the high four.
#[inline]
pub(crate) fn packed_kind(call: &Call<'_>) -> u64 {
    let codes = [call.collective.code(), call.data_type.code(), call.op.code(), 0];
    u64::from(u32::from_le_bytes(codes)) | (call.root as u64) << 32
}
