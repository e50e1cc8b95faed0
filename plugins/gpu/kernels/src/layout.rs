//! The constants and layouts that the host and the kernels share. They are prepended to the
//! kernels' source.

macro_rules! shared {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*

        pub(crate) fn definitions() -> String {
            let bits = |bytes: usize| if bytes == 8 { 64 } else { 32 };
            [$(format!(
                "constexpr u{} {} = {}ull;\n",
                bits(size_of::<$type>()),
                stringify!($name),
                $name
            )),*]
            .concat()
        }
    };
}

shared! {
    /// Threads in a block.
    THREADS: u32 = 512;
    /// Words of steps in a [`Batch`]: a full exchange, within the 4 KiB that parameters may take.
    BATCH_WORDS: usize = 453;
    /// Words that describe one transfer of an exchange.
    TRANSFER_WORDS: usize = 7;
    /// The number of slots that a transfer cycles through.
    SLOTS: u32 = 8;
    /// The most flags in one step.
    MAX_FLAGS: usize = 64;
    /// A reduction has at most 2 to this power of sources.
    DEPTH: u32 = 8;

    /// Action: copies bytes.
    COPY: u8 = 0;
    /// Action: combines sources.
    REDUCE: u8 = 1;
    /// Action: multiplies by a factor.
    SCALE: u8 = 2;
    /// Action: adds to the queue's counter.
    ADVANCE: u8 = 3;
    /// Action: raises flags.
    SIGNAL: u8 = 4;
    /// Action: waits for flags, and lowers them.
    WAIT: u8 = 5;
    /// Action: marks flags as waited for, before a wait by the driver.
    ANNOUNCE: u8 = 6;
    /// Action: makes transfers.
    EXCHANGE: u8 = 7;

    /// Operator: sum.
    SUM: u8 = 0;
    /// Operator: product.
    PRODUCT: u8 = 1;
    /// Operator: maximum.
    MAX: u8 = 2;
    /// Operator: minimum.
    MIN: u8 = 3;
    /// Operator: bitwise and.
    AND: u8 = 4;
    /// Operator: bitwise or.
    OR: u8 = 5;
    /// Operator: bitwise exclusive or.
    XOR: u8 = 6;

    /// Trait of a step: its integers are signed.
    SIGNED: u16 = 1;
    /// Trait of a step: no operand is wide, and one element starts a 16-byte word in all of them.
    UNIFORM: u16 = 2;
    /// Trait of a step: it computes nothing, and so does not saturate.
    COPIED: u16 = 4;

    /// Value of the hold flag: a stopped queue's stream continues.
    HOLD_RELEASE: u64 = 1;
    /// Value of the hold flag: the kernel traps.
    HOLD_TRAP: u64 = 2;

    /// Marks an operand's address if its elements are f32 in place of a narrower float.
    WIDE: u64 = 1 << 63;
    /// Marks a flag's address if the queue's counter is added to its stamp.
    COUNTED: u64 = 1;
}

/// The one parameter of every kernel; `source/batch.cuh` reads it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// The address of the queue's two words of device memory, which start as zero.
    pub queue: u64,
    /// The address of the queue's `DeviceStatus`.
    pub status: u64,
    /// The address of the flag at which the queue waits once it has stopped, or 0 for none.
    pub hold: u64,
    /// How many of the words are used.
    pub length: u64,
    /// The steps.
    pub words: [u64; BATCH_WORDS],
}

/// A kernel, by the element type that it reduces. Every kernel also runs copies and flag steps, but
/// only [`Self::Int8`] runs an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named after its elements")]
pub enum Kernel {
    Int8,
    Int16,
    Int32,
    Int64,
    F16,
    Bf16,
    F32,
    F64,
    E4m3,
    E5m2,
}

impl Kernel {
    /// Every kernel, in the order of their discriminants.
    pub const ALL: [Self; 10] = {
        use Kernel::*;
        [Int8, Int16, Int32, Int64, F16, Bf16, F32, F64, E4m3, E5m2]
    };

    /// The kernel's symbol name.
    pub fn symbol(self) -> String {
        format!("oxccl_{self:?}").to_lowercase()
    }
}
