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

    /// The most steps in a [`KernelPlan`].
    KERNEL_STEPS: usize = 64;
    /// The most operands in a [`KernelPlan`].
    KERNEL_OPERANDS: usize = 128;
    /// A tile has 2 to this power of 16-byte words.
    TILE_BITS: u32 = 7;
    /// The most slices of a round, and so the most blocks of a kernel plan.
    SLICES: u32 = 32;
    /// The size of a `DeviceFifo`.
    FIFO_BYTES: u32 = 256;
    /// The size of a `DeviceSlotFlags`.
    SLOT_FLAG_BYTES: u32 = 384;
    /// Where the slices' flags start in a `DeviceSlotFlags`.
    SLICE_FLAGS_AT: u32 = 128;

    /// The bits of [`KernelStep::code`] that hold the action.
    ACTION_BITS: u8 = 3;
    /// Trait of a step: it computes nothing, and so does not saturate.
    COPIED: u8 = 4;
    /// Trait of a kernel plan's step: it divides by the kernel plan's divisor.
    DIVIDES: u8 = 8;
    /// Trait of a kernel plan's step: it is the first of a burst.
    STARTS_BURST: u8 = 16;
    /// Trait of a kernel plan's step: all blocks finish the earlier steps before any block starts
    /// it.
    AFTER_ALL: u8 = 32;
    /// Trait of a batch's step, or of a kernel plan: its integers are signed.
    SIGNED: u8 = 1;
    /// Trait of a kernel plan: it is an exchange, and not a collective.
    IS_EXCHANGE: u8 = 2;
    /// Trait of a kernel plan: a peer may read one of its messages in this rank's buffer.
    SENDS_IN_PLACE: u8 = 4;
    /// Trait of an operand: it is a FIFO's next message.
    IS_MESSAGE: u8 = 1;
    /// Trait of an operand: it is memory in which each round comes after the one before.
    IS_BUFFER: u8 = 2;
    /// Trait of an operand: its step writes it.
    IS_TARGET: u8 = 4;
    /// Trait of an operand: its elements are f32 in place of a narrower float.
    IS_WIDE: u8 = 8;

    /// Value of the hold flag: a stopped queue's stream continues.
    HOLD_RELEASE: u64 = 1;
    /// Value of the hold flag: the kernel traps.
    HOLD_TRAP: u64 = 2;

    /// Marks an operand's address if its elements are f32 in place of a narrower float.
    WIDE: u64 = 1 << 63;
    /// Marks an operand's address if its data is in packets.
    PACKETS: u64 = 1 << 62;
    /// Marks a flag's address if the queue's counter is added to its stamp.
    COUNTED: u64 = 1;
}

/// The parameter of [`Kernel::Batch`]; `source/batch.cuh` reads it.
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

/// The parameter of [`Kernel::Plan`]; `source/kernel_plan.cuh` reads it. A field with no comment is
/// that of a `KernelPlan` or a [`Batch`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields of a `KernelPlan` are described there")]
pub struct KernelPlan {
    pub state: u64,
    pub fifos: u64,
    pub status: u64,
    pub hold: u64,
    pub times: [u64; 2],
    pub chunk_bytes: u64,
    pub factor: u64,
    pub factor_address: u64,
    pub advance: u64,
    /// An address and a value.
    pub started: [u64; 2],
    /// An address and a value.
    pub ended: [u64; 2],
    pub divisor: u32,
    /// How many of the steps are used.
    pub step_count: u16,
    /// How many of the operands are used.
    pub operand_count: u16,
    /// An operator such as [`SUM`].
    pub op: u8,
    /// A set of traits such as [`IS_EXCHANGE`].
    pub traits: u8,
    /// An [`Element`], and its size.
    pub element: u8,
    pub element_bytes: u8,
    pub steps: [KernelStep; KERNEL_STEPS],
    pub operands: [KernelOperand; KERNEL_OPERANDS],
}

/// One step of a [`KernelPlan`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the SDK's struct of this name describes the other fields")]
pub struct KernelStep {
    pub bytes: u64,
    pub stamp: u64,
    /// In an exchange, this is instead the previous step that uses the same FIFO, or else this
    /// step.
    pub lag: u32,
    /// The step's first operand.
    pub first: u8,
    pub sources: u8,
    pub targets: u8,
    /// An action such as [`COPY`], and traits such as [`STARTS_BURST`].
    pub code: u8,
}

/// One operand of a [`KernelPlan`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the SDK's struct of this name describes the other fields")]
pub struct KernelOperand {
    pub address: u64,
    /// The FIFO, above 8 bits of traits such as [`IS_MESSAGE`].
    pub fifo_and_traits: u32,
    pub salt: u16,
    /// The first operand that uses the same FIFO.
    pub first_use: u8,
    /// The step that the operand belongs to.
    pub step: u8,
}

/// The element types that differ in their arithmetic. Signed and unsigned integers do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named after its elements")]
pub enum Element {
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

/// One of the kernels, by the type of its parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Runs a [`Batch`].
    Batch,
    /// Runs a [`KernelPlan`].
    Plan,
}

impl Kernel {
    /// Every kernel, in the order of their discriminants.
    pub const ALL: [Self; 2] = [Self::Batch, Self::Plan];

    /// The kernel's symbol name.
    pub fn symbol(self) -> String {
        format!("oxccl_{self:?}").to_lowercase()
    }

    /// The size of the kernel's parameter.
    pub fn parameter_bytes(self) -> usize {
        if self == Self::Batch { size_of::<Batch>() } else { size_of::<KernelPlan>() }
    }
}
