//! What a front end knows about a call beyond its [`Call`](oxccl_abi::Call).

/// The arguments of a call in another interface, such as MPI, whose types and operators oxccl runs
/// as bytes and closures. A label is checked between ranks and shown in messages. It never affects
/// a plan. Calls through oxccl's own API have the default label.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// Must be equal on all ranks. It is not 0 in a labelled call.
    pub code: u16,
    /// The class of the elements, below 128. A sender's class and its receiver's must be equal,
    /// unless either is 0. Ranks that exchange no data may differ.
    pub class: u8,
    /// The name of the elements. It is only shown.
    pub name: u8,
    /// The bytes in an element, or 0 if messages are to count in bytes. It is only shown.
    pub element_size: u8,
}

impl Label {
    /// The label in the low 40 bits of a word.
    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        let [low, high] = self.code.to_le_bytes();
        u64::from_le_bytes([low, high, self.class, self.name, self.element_size, 0, 0, 0])
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        let [low, high, class, name, element_size, ..] = bits.to_le_bytes();
        Self { code: u16::from_le_bytes([low, high]), class, name, element_size }
    }

    /// Whether data of one class may be received as the other.
    #[inline]
    pub fn classes_match(a: u8, b: u8) -> bool {
        a == b || a == 0 || b == 0
    }
}
