//! Profilers: they receive events as a communicator works.

use std::ops::BitOr;

use abi_stable::{
    StableAbi, sabi_trait,
    std_types::{RBox, ROption, RSlice, RStr},
};

use crate::{Collective, CommunicatorInfo, DataType, Outcome, Protocol, ReduceOp, StepKind};

/// The kinds of [`Event`] that a profiler wants. Combine them with `|`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct EventMask(u64);

impl EventMask {
    /// No events. The communicator then runs as if there were no profiler.
    pub const NONE: Self = Self(0);
    /// Collectives in host memory.
    pub const CALLS: Self = Self(1);
    /// Each round of each step of those collectives.
    pub const STEPS: Self = Self(2);
    /// Sends and receives in host memory.
    pub const TRANSFERS: Self = Self(4);
    /// Collectives, sends and receives on a device.
    pub const DEVICE: Self = Self(8);

    /// Whether the two masks have a kind in common.
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for EventMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A collective, and how it runs.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct CallInfo<'a> {
    /// Which collective.
    pub collective: Collective,
    /// The type of an element.
    pub data_type: DataType,
    /// The operator, if the collective [reduces](Collective::reduces).
    pub op: ReduceOp,
    /// The protocol.
    pub protocol: Protocol,
    /// The root, if the collective [has one](Collective::is_rooted).
    pub root: usize,
    /// Elements in this rank's own block; if the call has no blocks, in the buffer.
    pub count: usize,
    /// Bytes in the larger buffer.
    pub bytes: usize,
    /// The algorithm's name. It dereferences to `str`.
    pub algorithm: RStr<'a>,
}

/// A send or a receive.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct TransferInfo {
    /// Whether it is a send.
    pub sends: bool,
    /// The type of an element.
    pub data_type: DataType,
    /// The other rank, in the communicator.
    pub peer: usize,
    /// The tag.
    pub tag: u64,
    /// The size of the message.
    pub bytes: usize,
}

/// Something that has happened on one rank of a communicator.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A collective began to run. A communicator runs one at a time.
    CallBegan {
        /// The call's number in the communicator, from 1. It is the same on all ranks.
        number: u64,
        /// The call.
        call: CallInfo<'a>,
    },
    /// The collective is complete.
    CallEnded {
        /// The call's number.
        number: u64,
    },
    /// A round of a step of the running collective now waits only for its peers. Rounds overlap.
    StepBegan {
        /// The step's position in the plan.
        step: usize,
        /// The round, from 0.
        round: usize,
        /// What the step does.
        kind: StepKind,
        /// The elements that the round handles.
        count: usize,
        /// The ranks that the step sends to or receives from.
        peers: RSlice<'a, usize>,
    },
    /// A round of a step is complete.
    StepEnded {
        /// The step's position in the plan.
        step: usize,
        /// The round.
        round: usize,
    },
    /// A send or a receive was submitted. Several may be under way.
    TransferBegan {
        /// The transfer's number on this rank, from 1.
        id: u64,
        /// The transfer.
        transfer: TransferInfo,
    },
    /// A send or a receive is over.
    TransferEnded {
        /// The transfer's number.
        id: u64,
    },
    /// A collective, or else a group's sends and receives, went onto a device's stream.
    DeviceEnqueued {
        /// The work's number on this rank, from 1.
        id: u64,
        /// Whether the work went into a graph. Only [`Self::DeviceReplayed`] then follows.
        is_captured: bool,
        /// The collective, if the work is one.
        call: ROption<CallInfo<'a>>,
        /// The sends and receives, unless the work is a collective.
        transfers: RSlice<'a, TransferInfo>,
    },
    /// The host saw that the device had begun the work. A device runs a communicator's work in order.
    /// Sends and receives count as begun once the communicator's earlier work is complete.
    DeviceBegan {
        /// The work's number.
        id: u64,
    },
    /// The host saw that the device had completed the work.
    DeviceEnded {
        /// The work's number.
        id: u64,
    },
    /// The host saw that a graph had begun a captured collective. It misses those that are short.
    DeviceReplayed {
        /// The work's number.
        id: u64,
    },
    /// The communicator failed. Nothing that has begun will end. Every profiler gets this event.
    Failed {
        /// The error's message.
        text: RStr<'a>,
    },
}

impl Event<'_> {
    /// The masks that select this event.
    pub fn mask(&self) -> EventMask {
        match self {
            Self::CallBegan { .. } | Self::CallEnded { .. } => EventMask::CALLS,
            Self::StepBegan { .. } | Self::StepEnded { .. } => EventMask::STEPS,
            Self::TransferBegan { .. } | Self::TransferEnded { .. } => EventMask::TRANSFERS,
            Self::DeviceEnqueued { .. }
            | Self::DeviceBegan { .. }
            | Self::DeviceEnded { .. }
            | Self::DeviceReplayed { .. } => EventMask::DEVICE,
            Self::Failed { .. } => EventMask(u64::MAX),
        }
    }
}

/// A profiler, for all of a rank's communicators.
#[sabi_trait]
pub trait Profiler: Send + Sync {
    /// Starts following a new communicator.
    #[sabi(last_prefix_field)]
    fn open(&self, communicator: &CommunicatorInfo<'_>) -> Outcome<CommProfilerBox>;
}

/// A [`Profiler`] from any plugin.
pub type ProfilerBox = Profiler_TO<'static, RBox<()>>;

/// A profiler, for one communicator.
#[sabi_trait]
pub trait CommProfiler: Send {
    /// The events that it wants. The runtime asks once.
    fn mask(&self) -> EventMask;

    /// Receives an event. `time` is in nanoseconds since 1970, and never goes back.
    #[sabi(last_prefix_field)]
    fn on_event(&mut self, time: u64, event: &Event<'_>) -> Outcome<()>;
}

/// A [`CommProfiler`] from any plugin.
pub type CommProfilerBox = CommProfiler_TO<'static, RBox<()>>;
