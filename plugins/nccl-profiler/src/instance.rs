//! The functions of NCCL's profilers, `ncclProfiler_v1` to `v6`.

use std::{
    ffi::{c_char, c_int},
    ptr::{self, null, null_mut},
    sync::{
        Mutex,
        atomic::{AtomicI32, Ordering::Relaxed},
    },
};

use oxccl_nccl_abi::{Logger, Opaque, Out, Status};
use oxccl_nccl_loader::ExportedTable;
use oxccl_sdk::{CommunicatorInfo, PerProcess, Result, lock};

use crate::{
    PROFILER,
    descriptor::{Descriptor, Encoded, EventType, Handle},
};

/// The types of event that the plugin wants. As in NCCL, a process has one mask, whose address the
/// plugin may keep.
static MASK: AtomicI32 = AtomicI32::new(0);

/// Held around every `init` and `finalize`, in which plugins count their communicators.
static INIT_LOCK: PerProcess<Mutex<()>> = PerProcess::new();

/// The states that oxccl records, all of which came with version 4 or later.
#[derive(Clone, Copy)]
pub(crate) enum State {
    KernelChannelStop = 22,
    GroupStartApiStop = 23,
    GroupEndApiStart = 24,
}

type Text = *const c_char;

/// Each version takes the context to create and the mask. Later ones also take the communicator's
/// name and hash, its numbers of hosts and of ranks, and this rank.
#[derive(Clone, Copy)]
#[repr(C)]
union Init {
    v1: Option<unsafe extern "C" fn(Out, *mut c_int) -> Status>,
    v4: Option<
        unsafe extern "C" fn(Out, *mut c_int, Text, u64, c_int, c_int, c_int, Logger) -> Status,
    >,
    v5: Option<
        unsafe extern "C" fn(Out, u64, *mut c_int, Text, c_int, c_int, c_int, Logger) -> Status,
    >,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Functions {
    name: Text,
    init: Init,
    start_event: Option<unsafe extern "C" fn(Opaque, Out, *mut Encoded) -> Status>,
    stop_event: Option<unsafe extern "C" fn(Opaque) -> Status>,
    record_event_state: Option<unsafe extern "C" fn(Opaque, c_int, *mut u64) -> Status>,
    finalize: Option<unsafe extern "C" fn(Opaque) -> Status>,
}

#[derive(Clone, Copy)]
pub(crate) struct ProfilerTable {
    functions: Functions,
    version: u8,
}

// SAFETY: the table holds only functions, and a name that is not read.
unsafe impl Send for ProfilerTable {}
// SAFETY: as above.
unsafe impl Sync for ProfilerTable {}

impl ProfilerTable {
    pub(crate) fn read(ExportedTable { table, version }: ExportedTable) -> Self {
        // SAFETY: the symbol's name says that it is a profiler's table.
        Self { functions: unsafe { table.cast::<Functions>().read() }, version }
    }
}

/// A profiler that has been initialised for one communicator. As in NCCL, the results of the calls
/// for events are ignored.
pub(crate) struct ProfilerInstance {
    table: ProfilerTable,
    context: Opaque,
    /// This rank, and the communicator's hash.
    identity: (usize, u64),
}

// SAFETY: only the profiler uses the context, and NCCL calls it on several threads.
unsafe impl Send for ProfilerInstance {}

impl ProfilerInstance {
    pub(crate) fn start(
        table: ProfilerTable,
        logger: Logger,
        communicator: &CommunicatorInfo<'_>,
    ) -> Result<Self> {
        let CommunicatorInfo { hash, rank, .. } = *communicator;
        let [hosts, ranks, own] =
            [communicator.host_count(), communicator.size(), rank].map(|it| it as c_int);
        let (init, mask) = (table.functions.init, MASK.as_ptr());
        let mut context = null_mut();
        let _one_at_a_time = lock(INIT_LOCK.get());
        // SAFETY: each union field matches the table's version.
        PROFILER.call("init", || unsafe {
            Some(match table.version {
                ..4 => init.v1?(&mut context, mask),
                4 => init.v4?(&mut context, mask, null(), hash, hosts, ranks, own, logger),
                5.. => init.v5?(&mut context, hash, mask, null(), hosts, ranks, own, logger),
            })
        })?;
        Ok(Self { table, context, identity: (rank, hash) })
    }

    /// Whether the plugin's version has this type of event.
    pub(crate) fn has(&self, event_type: EventType) -> bool {
        self.table.version >= event_type.first_version()
    }

    /// Starts an event, if the plugin wants its type.
    pub(crate) fn start_event(&self, descriptor: Descriptor<'_>, parent: Handle) -> Handle {
        let event_type = descriptor.event_type();
        let is_wanted =
            self.has(event_type) && MASK.load(Relaxed) & event_type.enabling_bits() != 0;
        let mut handle = null_mut();
        if let Some(start) = self.table.functions.start_event.filter(|_| is_wanted) {
            let mut encoded = descriptor.encode(self.table.version, parent, self.identity);
            // SAFETY: the descriptor has the layout of the table's version.
            unsafe { start(self.context, &mut handle, &mut encoded) };
        }
        Handle(handle.expose_provenance())
    }

    pub(crate) fn stop_event(&self, event: Handle) {
        if let Some((stop, event)) = self.table.functions.stop_event.zip(event.pointer()) {
            // SAFETY: the plugin made the handle.
            unsafe { stop(event) };
        }
    }

    /// Records a state of an event, and the time of a channel's end.
    pub(crate) fn record(&self, event: Handle, state: State, mut time: Option<u64>) {
        let record = self.table.functions.record_event_state.filter(|_| self.table.version >= 4);
        if let Some((record, event)) = record.zip(event.pointer()) {
            // SAFETY: the plugin made the handle, and from version 4 a state's arguments are a word.
            unsafe {
                record(event, state as c_int, time.as_mut().map_or(null_mut(), ptr::from_mut))
            };
        }
    }
}

impl Drop for ProfilerInstance {
    fn drop(&mut self) {
        if self.context.is_null() {
            return;
        }
        let _one_at_a_time = lock(INIT_LOCK.get());
        // SAFETY: `init` made the context, which is not used again.
        let finalize = || Some(unsafe { self.table.functions.finalize?(self.context) });
        PROFILER.log_close_error(PROFILER.call("finalize", finalize));
    }
}
