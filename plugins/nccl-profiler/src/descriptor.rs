//! NCCL's description of an event: a type, a parent, a rank and a union whose layout differs in
//! nearly every version. It is written field by field, each at its natural alignment.

use std::ptr;

use oxccl_nccl_abi::Opaque;
use oxccl_sdk::{CallInfo, TransferInfo};

use crate::names::{self, Name};

/// The address that a plugin gave an event, or 0 if it takes no interest in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) usize);

impl Handle {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn pointer(self) -> Option<Opaque> {
        (self != Self::NONE).then(|| ptr::with_exposed_provenance_mut(self.0))
    }
}

/// The types that oxccl reports, as their bits in a plugin's mask.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EventType {
    Group = 1,
    Coll = 2,
    P2p = 4,
    KernelChannel = 64,
    GroupApi = 256,
    CollApi = 512,
    P2pApi = 1024,
}

impl EventType {
    pub(crate) fn first_version(self) -> u8 {
        match self {
            Self::Group | Self::Coll | Self::P2p => 1,
            Self::KernelChannel => 3,
            Self::GroupApi | Self::CollApi | Self::P2pApi => 5,
        }
    }

    /// The bits that turn this type on: its own, and those of every type that can be below it.
    pub(crate) fn enabling_bits(self) -> i32 {
        /// Proxy operations and steps, kernel channels and a network plugin's events.
        const BELOW_OPERATIONS: i32 = 8 | 16 | 64 | 128;
        const KERNEL_LAUNCH: i32 = 2048;
        self as i32
            | match self {
                Self::KernelChannel => 0,
                Self::Coll | Self::P2p => BELOW_OPERATIONS,
                Self::CollApi => Self::Coll.enabling_bits(),
                Self::P2pApi => Self::P2p.enabling_bits(),
                Self::Group => Self::Coll.enabling_bits() | Self::P2p.enabling_bits(),
                Self::GroupApi => {
                    Self::CollApi.enabling_bits() | Self::P2pApi.enabling_bits() | KERNEL_LAUNCH
                }
            }
    }
}

/// A collective, a send or a receive, in NCCL's terms.
pub(crate) struct Operation {
    function: Name,
    data_type: Name,
    count: usize,
    /// The root of a collective, or the peer of a transfer.
    rank: usize,
    collective: Option<CollectiveDetails>,
}

struct CollectiveDetails {
    sequence: u64,
    op: u8,
    bytes: usize,
    algorithm: Name,
    protocol: Name,
}

impl Operation {
    /// `None` if NCCL has no such collective.
    pub(crate) fn collective(call: &CallInfo<'_>, sequence: u64, ranks: usize) -> Option<Self> {
        let (data_type, element_size) = names::data_type(call.data_type);
        let details = CollectiveDetails {
            sequence,
            op: call.op.code(),
            bytes: call.bytes,
            algorithm: names::algorithm(&call.algorithm),
            protocol: names::protocol(call.protocol),
        };
        // NCCL counts the elements of one rank's block, where a call has blocks.
        use oxccl_sdk::Collective as C;
        let is_whole = matches!(call.collective, C::ALL_REDUCE | C::REDUCE | C::BROADCAST);
        let count = call.bytes / if is_whole { 1 } else { ranks } / element_size;
        let function = names::function(call.collective)?;
        Some(Self { function, data_type, count, rank: call.root, collective: Some(details) })
    }

    pub(crate) fn transfer(transfer: &TransferInfo) -> Self {
        let (data_type, element_size) = names::data_type(transfer.data_type);
        let (function, count) = (names::transfer(transfer.sends), transfer.bytes / element_size);
        Self { function, data_type, count, rank: transfer.peer, collective: None }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Descriptor<'a> {
    GroupApi,
    Api(&'a Operation),
    Group,
    /// An operation, and its group's event.
    Operation(&'a Operation, Handle),
    /// A kernel's channel, and the time at which it began.
    Channel(u64),
}

/// Zeros with room for the descriptor of any version, and how much has been written.
#[repr(C, align(8))]
pub(crate) struct Encoded {
    bytes: [u8; 128],
    len: usize,
    version: u8,
}

/// The numbers of channels and of warps that every operation is said to have.
const CHANNELS: u8 = 1;
const WARPS: u8 = 1;

/// oxccl does not show a call's buffers or stream.
const NO_POINTER: usize = 0;

impl Encoded {
    fn field<const SIZE: usize>(&mut self, bytes: [u8; SIZE]) -> &mut Self {
        let start = self.len.next_multiple_of(SIZE);
        self.len = start + SIZE;
        self.bytes[start..self.len].copy_from_slice(&bytes);
        self
    }

    fn byte(&mut self, value: u8) -> &mut Self {
        self.field([value])
    }

    fn int(&mut self, value: usize) -> &mut Self {
        self.field((value as i32).to_ne_bytes())
    }

    fn word(&mut self, value: usize) -> &mut Self {
        self.field(value.to_ne_bytes())
    }

    fn name(&mut self, Name(number, text): Name) -> &mut Self {
        if self.version == 1 {
            self.byte(number)
        } else {
            self.word(text.as_ptr().expose_provenance())
        }
    }

    fn operation(&mut self, operation: &Operation, group: Handle, hash: u64) {
        let &Operation { function, data_type, count, rank, .. } = operation;
        let version = self.version;
        if version < 4 {
            // The communicator's name, which it lacks, and its hash.
            self.word(NO_POINTER).word(hash as usize);
        }
        match &operation.collective {
            Some(CollectiveDetails { sequence, op, bytes, algorithm, protocol }) => {
                self.word(*sequence as usize).name(function).word(NO_POINTER).word(NO_POINTER);
                self.word(count).int(rank).name(data_type);
                if version == 1 {
                    self.int((*op).into());
                }
                if version < 3 {
                    self.word(*bytes);
                }
                self.byte(CHANNELS).byte(WARPS).name(*algorithm).name(*protocol);
            }
            None => {
                self.name(function).word(NO_POINTER).name(data_type).word(count).int(rank);
                if version >= 4 {
                    self.byte(CHANNELS);
                }
            }
        }
        if version >= 5 {
            self.word(group.0);
        }
    }
}

impl Descriptor<'_> {
    pub(crate) fn event_type(&self) -> EventType {
        match self {
            Self::GroupApi => EventType::GroupApi,
            Self::Api(Operation { collective: Some(_), .. }) => EventType::CollApi,
            Self::Api(_) => EventType::P2pApi,
            Self::Group => EventType::Group,
            Self::Operation(Operation { collective: Some(_), .. }, _) => EventType::Coll,
            Self::Operation(..) => EventType::P2p,
            Self::Channel(_) => EventType::KernelChannel,
        }
    }

    /// The descriptor as `version` has it, on `rank` of the communicator with this `hash`.
    pub(crate) fn encode(
        &self,
        version: u8,
        parent: Handle,
        (rank, hash): (usize, u64),
    ) -> Encoded {
        let mut encoded = Encoded { bytes: [0; _], len: 0, version };
        match version {
            ..5 => encoded.byte(self.event_type() as u8),
            5.. => encoded.word(self.event_type() as usize),
        };
        encoded.word(parent.0).int(rank);
        encoded.len = encoded.len.next_multiple_of(size_of::<usize>());
        match *self {
            // The group is not captured, and its depth is 1.
            Self::GroupApi => _ = encoded.byte(0).int(1),
            Self::Api(operation) => {
                encoded.name(operation.function).word(operation.count).name(operation.data_type);
                if operation.collective.is_some() {
                    encoded.int(operation.rank);
                }
            }
            Self::Group => {}
            Self::Operation(operation, group) => encoded.operation(operation, group, hash),
            Self::Channel(time) => _ = encoded.byte(0).word(time as usize),
        }
        encoded
    }
}
