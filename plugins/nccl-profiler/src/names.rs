//! NCCL's names and numbers for what a call does. Profilers keep the strings, which are static.

use std::ffi::CStr;

use oxccl_sdk::{Collective, DataType, Protocol};

/// A value as version 1 takes it, and as later versions do.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub(crate) u8, pub(crate) &'static CStr);

/// An algorithm that NCCL lacks. Version 1 has no number for that, and its plugins may crash on one
/// that they do not know, so it gets the ring's.
const UNKNOWN: Name = Name(1, c"Unknown");

/// `None` if NCCL has no such collective.
pub(crate) fn function(collective: Collective) -> Option<Name> {
    Some(match collective.even() {
        Collective::BROADCAST => Name(0, c"Broadcast"),
        Collective::REDUCE => Name(1, c"Reduce"),
        Collective::ALL_GATHER => Name(2, c"AllGather"),
        Collective::REDUCE_SCATTER => Name(3, c"ReduceScatter"),
        Collective::ALL_REDUCE => Name(4, c"AllReduce"),
        Collective::ALL_TO_ALL => Name(8, c"AlltoAll"),
        Collective::SCATTER => Name(9, c"Scatter"),
        Collective::GATHER => Name(10, c"Gather"),
        _ => return None,
    })
}

pub(crate) fn transfer(sends: bool) -> Name {
    if sends { Name(6, c"Send") } else { Name(7, c"Recv") }
}

/// The name and the size of an element. A type that NCCL does not name counts as bytes.
pub(crate) fn data_type(data_type: DataType) -> (Name, usize) {
    let name = match data_type {
        DataType::I32 => c"ncclInt32",
        DataType::U32 => c"ncclUint32",
        DataType::I64 => c"ncclInt64",
        DataType::U64 => c"ncclUint64",
        DataType::F16 => c"ncclFloat16",
        DataType::F32 => c"ncclFloat32",
        DataType::F64 => c"ncclFloat64",
        DataType::BF16 => c"ncclBfloat16",
        DataType::F8E4M3 => c"ncclFloat8e4m3",
        DataType::F8E5M2 => c"ncclFloat8e5m2",
        _ => return (Name(0, c"ncclInt8"), 1),
    };
    (Name(data_type.code(), name), data_type.size().unwrap_or(1))
}

pub(crate) fn algorithm(name: &str) -> Name {
    match name {
        "tree" => Name(0, c"TREE"),
        "ring" => Name(1, c"RING"),
        "circulant" => Name(6, c"PAT"),
        _ => UNKNOWN,
    }
}

pub(crate) fn protocol(protocol: Protocol) -> Name {
    match protocol {
        Protocol::LL => Name(0, c"LL"),
        Protocol::LL128 => Name(1, c"LL128"),
        _ => Name(2, c"SIMPLE"),
    }
}
