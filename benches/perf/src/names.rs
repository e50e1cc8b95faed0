//! Collectives, types and operators, under the names that nccl-tests gives them.

use std::fmt;
use std::str::FromStr;

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($item:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`.")] $item,)*
        }

        impl $name {
            /// Every value, in the order in which a run takes them.
            pub const ALL: &[Self] = &[$(Self::$item),*];

            /// Every value's name.
            pub const NAMES: &[&str] = &[$($text),*];

            /// The name on the command line and in the table.
            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($text => Ok(Self::$item),)*
                    _ => Err(format!("expected one of {}", Self::NAMES.join(", "))),
                }
            }
        }
    };
}

named! {
    /// What to time.
    Collective {
        AllReduce = "all_reduce",
        AllGather = "all_gather",
        ReduceScatter = "reduce_scatter",
        Broadcast = "broadcast",
        Reduce = "reduce",
        AllToAll = "alltoall",
        Gather = "gather",
        Scatter = "scatter",
        SendRecv = "sendrecv",
        Scan = "scan",
        Exscan = "exscan",
    }
}

named! {
    /// The type of an element.
    DataType {
        I8 = "int8",
        U8 = "uint8",
        I16 = "int16",
        U16 = "uint16",
        I32 = "int32",
        U32 = "uint32",
        I64 = "int64",
        U64 = "uint64",
        F16 = "half",
        F32 = "float",
        F64 = "double",
        Bf16 = "bfloat16",
        F8E4M3 = "f8e4m3",
        F8E5M2 = "f8e5m2",
    }
}

named! {
    /// How elements are reduced.
    Operator {
        Sum = "sum",
        Product = "prod",
        Max = "max",
        Min = "min",
        Average = "avg",
        ScaledSum = "mulsum",
        And = "and",
        Or = "or",
        Xor = "xor",
    }
}

impl Operator {
    /// Whether the operator is defined on the type: the bitwise ones take only integers.
    pub(crate) fn takes(self, data_type: DataType) -> bool {
        use DataType::*;
        !matches!(self, Self::And | Self::Or | Self::Xor)
            || matches!(data_type, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64)
    }
}

/// One value, or each in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OneOrAll<T> {
    /// `all`.
    All,
    /// Just this one.
    One(T),
}

impl<T: Copy> OneOrAll<T> {
    pub(crate) fn among(self, all: &[T]) -> Vec<T> {
        match self {
            Self::All => all.to_vec(),
            Self::One(value) => vec![value],
        }
    }
}

impl<T: FromStr<Err = String>> FromStr for OneOrAll<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "all" => Ok(Self::All),
            _ => text.parse().map(Self::One).map_err(|expected| expected + ", or all"),
        }
    }
}
