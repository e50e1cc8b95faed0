//! The names of collectives, element types and operators.

use abi_stable::StableAbi;

/// Declares a set of named values that can grow: a plugin that is handed a value from a later
/// release sees one that it does not know, where a Rust `enum` would be undefined behaviour.
macro_rules! open_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $item:ident = $code:literal, $text:literal;)* }) => {
        $(#[$meta])*
        #[repr(transparent)]
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, StableAbi)]
        pub struct $name(u8);

        impl $name {
            $($(#[$doc])* pub const $item: Self = Self($code);)*

            /// Every value that this release knows.
            pub const ALL: &[Self] = &[$(Self::$item),*];

            /// The number that stands for this value in frames and across the ABI.
            pub const fn code(self) -> u8 {
                self.0
            }

            /// The value that `code` stands for, known or not.
            pub const fn from_code(code: u8) -> Self {
                Self(code)
            }

            /// The name that messages use.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$item => $text,)*
                    _ => "unknown",
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

open_enum! {
    /// A collective operation. The `_V` forms have a count for each rank.
    Collective {
        /// Every rank gets the reduction of all inputs.
        ALL_REDUCE = 0, "all_reduce";
        /// The root gets the reduction of all inputs.
        REDUCE = 1, "reduce";
        /// Every rank gets the root's input.
        BROADCAST = 2, "broadcast";
        /// Every rank gets all inputs, in rank order.
        ALL_GATHER = 3, "all_gather";
        /// Rank r gets block r of the reduction of all inputs.
        REDUCE_SCATTER = 4, "reduce_scatter";
        /// The root gets all inputs, in rank order.
        GATHER = 5, "gather";
        /// Rank r gets block r of the root's input.
        SCATTER = 6, "scatter";
        /// Block s of rank r's output is block r of rank s's input.
        ALL_TO_ALL = 7, "all_to_all";
        /// [`Self::ALL_GATHER`] with uneven blocks, whose counts every rank knows.
        ALL_GATHER_V = 8, "all_gather_v";
        /// [`Self::REDUCE_SCATTER`] with uneven blocks, whose counts every rank knows.
        REDUCE_SCATTER_V = 9, "reduce_scatter_v";
        /// [`Self::GATHER`] with uneven blocks; only the root knows all counts.
        GATHER_V = 10, "gather_v";
        /// [`Self::SCATTER`] with uneven blocks; only the root knows all counts.
        SCATTER_V = 11, "scatter_v";
        /// [`Self::ALL_TO_ALL`] with uneven blocks; a rank knows those that it sends and receives.
        ALL_TO_ALL_V = 12, "all_to_all_v";
        /// No rank leaves before all have entered.
        BARRIER = 13, "barrier";
        /// Rank r gets the reduction of the inputs of ranks 0 to r.
        SCAN = 14, "scan";
        /// Rank r gets the reduction of the inputs of the ranks below r. Rank 0 has no output.
        EXSCAN = 15, "exscan";
    }
}

impl Collective {
    /// The even form of an uneven collective; any other is returned as it is.
    pub const fn even(self) -> Self {
        match self {
            Self::ALL_GATHER_V => Self::ALL_GATHER,
            Self::REDUCE_SCATTER_V => Self::REDUCE_SCATTER,
            Self::GATHER_V => Self::GATHER,
            Self::SCATTER_V => Self::SCATTER,
            Self::ALL_TO_ALL_V => Self::ALL_TO_ALL,
            other => other,
        }
    }

    /// Whether each rank's block has a count of its own.
    pub const fn is_uneven(self) -> bool {
        self.even().0 != self.0
    }

    /// Whether the collective takes an operator.
    pub const fn reduces(self) -> bool {
        matches!(self.even(), Self::ALL_REDUCE | Self::REDUCE | Self::REDUCE_SCATTER)
            || self.is_scan()
    }

    /// Whether the collective is a prefix reduction: [`Self::SCAN`] or [`Self::EXSCAN`].
    pub const fn is_scan(self) -> bool {
        matches!(self, Self::SCAN | Self::EXSCAN)
    }

    /// Whether the collective takes a root.
    pub const fn is_rooted(self) -> bool {
        matches!(self.even(), Self::REDUCE | Self::BROADCAST | Self::GATHER | Self::SCATTER)
    }

    /// Whether every rank knows all counts, so that they may steer the choice of algorithm.
    pub const fn counts_are_shared(self) -> bool {
        !matches!(self, Self::GATHER_V | Self::SCATTER_V | Self::ALL_TO_ALL_V)
    }
}

open_enum! {
    /// The type of an element. Codes 0 to 11 are NCCL's.
    DataType {
        /// `i8`.
        I8 = 0, "i8";
        /// `u8`.
        U8 = 1, "u8";
        /// `i32`.
        I32 = 2, "i32";
        /// `u32`.
        U32 = 3, "u32";
        /// `i64`.
        I64 = 4, "i64";
        /// `u64`.
        U64 = 5, "u64";
        /// IEEE 754 binary16.
        F16 = 6, "f16";
        /// `f32`.
        F32 = 7, "f32";
        /// `f64`.
        F64 = 8, "f64";
        /// bfloat16.
        BF16 = 9, "bf16";
        /// 8-bit float with 4 exponent bits and no infinity.
        F8E4M3 = 10, "f8e4m3";
        /// 8-bit float with 5 exponent bits.
        F8E5M2 = 11, "f8e5m2";
        /// `i16`.
        I16 = 12, "i16";
        /// `u16`.
        U16 = 13, "u16";
        /// A user's plain data, of which only the size is known.
        OPAQUE = 255, "plain data";
    }
}

impl DataType {
    /// Bytes in one element, unless the type is [`Self::OPAQUE`] or unknown.
    pub const fn size(self) -> Option<usize> {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => Some(1),
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => Some(2),
            Self::I32 | Self::U32 | Self::F32 => Some(4),
            Self::I64 | Self::U64 | Self::F64 => Some(8),
            _ => None,
        }
    }

    /// Whether this is a float narrower than f32, whose wide form is f32.
    pub const fn is_narrow_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F8E4M3 | Self::F8E5M2)
    }
}

open_enum! {
    /// How elements are combined. Codes 0 to 4 are NCCL's.
    ReduceOp {
        /// The sum.
        SUM = 0, "sum";
        /// The product.
        PRODUCT = 1, "product";
        /// The greatest.
        MAX = 2, "max";
        /// The least.
        MIN = 3, "min";
        /// The sum, divided once by the number of ranks.
        AVERAGE = 4, "average";
        /// The sum of the inputs, each first multiplied by its own rank's factor.
        SCALED_SUM = 5, "scaled sum";
        /// Bitwise and, of integers.
        BIT_AND = 6, "and";
        /// Bitwise or, of integers.
        BIT_OR = 7, "or";
        /// Bitwise exclusive or, of integers.
        BIT_XOR = 8, "xor";
        /// A user's operator, whose operands may be swapped.
        COMMUTATIVE = 254, "a commutative closure";
        /// A user's operator, whose operands must stay in rank order.
        ORDERED = 255, "an ordered closure";
    }
}

impl ReduceOp {
    /// Whether the operator is a user's own.
    pub const fn is_custom(self) -> bool {
        matches!(self, Self::COMMUTATIVE | Self::ORDERED)
    }
}

open_enum! {
    /// Where a buffer lives.
    MemoryKind {
        /// Memory that the CPU addresses.
        HOST = 0, "host";
        /// A device's memory, given by pointer.
        DEVICE = 1, "device";
        /// A device's memory, given by dma-buf descriptor.
        DMA_BUF = 2, "dma-buf";
    }
}

open_enum! {
    /// How much a log line matters.
    LogLevel {
        /// Something that the user should hear of without asking.
        WARN = 0, "warn";
        /// A decision that explains behaviour.
        INFO = 1, "info";
        /// Detail.
        TRACE = 2, "trace";
    }
}

open_enum! {
    /// Where an operand of a step is.
    Place {
        /// The call's input, which a plan only reads.
        INPUT = 0, "input";
        /// The call's output.
        OUTPUT = 1, "output";
        /// The plan's scratch.
        SCRATCH = 2, "scratch";
        /// The next message from, or to, another rank.
        PEER = 3, "peer";
    }
}

open_enum! {
    /// What a plugin provides.
    PluginKind {
        /// A network.
        NET = 0, "net";
        /// Shared-memory segments.
        SHM = 1, "shm";
        /// Direct access to a peer's memory.
        P2P = 2, "p2p";
        /// An accelerator.
        DEVICE = 3, "device";
        /// Collective algorithms.
        ALGORITHM = 4, "algorithm";
        /// Edits of the costs by which algorithms are chosen.
        TUNER = 5, "tuner";
        /// A receiver of events.
        PROFILER = 6, "profiler";
    }
}

open_enum! {
    /// What a step does, as a profiler sees it.
    StepKind {
        /// Sends to a peer.
        SEND = 0, "send";
        /// Receives from a peer.
        RECEIVE = 1, "receive";
        /// Copies within the rank.
        COPY = 2, "copy";
        /// Multiplies by this rank's factor.
        SCALE = 3, "scale";
        /// Combines inputs, some of which may be peers' messages.
        REDUCE = 4, "reduce";
    }
}

open_enum! {
    /// What a step of a plan does.
    Action {
        /// Moves the bytes of one input.
        COPY = 0, "copy";
        /// Combines the inputs; of one input, widens or narrows it.
        REDUCE = 1, "reduce";
        /// The last reduction that an element goes through, where an average divides.
        FINISH = 2, "finish";
        /// Multiplies one input by this rank's factor of a scaled sum.
        SCALE = 3, "scale";
    }
}

open_enum! {
    /// A limit on the size of a call's frames. The names are NCCL's, but no flags travel in data.
    Protocol {
        /// Every frame shares a ring slot with its header: 96 bytes. On a network, as `LL128`.
        LL = 0, "LL";
        /// Frames of up to 4 KiB, each copied into memory that the link owns.
        LL128 = 1, "LL128";
        /// Frames of any size, copied or zero-copy. A small message travels as under `LL128`.
        SIMPLE = 2, "Simple";
    }
}
