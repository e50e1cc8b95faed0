//! The C interface of NCCL's tuners, `ncclTunerPlugin_v2` to `v6`.

use std::{
    cell::UnsafeCell,
    ffi::{c_char, c_int},
    ptr::null_mut,
    sync::Mutex,
};

use oxccl_nccl_abi::{Logger, Opaque, Out, Status};
use oxccl_nccl_loader::ExportedTable;
use oxccl_sdk::{CommunicatorInfo, Result, lock};

use crate::TUNER;

const ALGORITHMS: usize = 7;
const PROTOCOLS: usize = 3;

/// Times by algorithm and protocol. The interface calls it `float**`, but it has no row pointers.
pub(crate) type CostTable = [[f32; PROTOCOLS]; ALGORITHMS];

/// The cost of a cell that cannot run the call.
pub(crate) const IGNORED: f32 = -1.0;

/// The constants of NCCL's own cost model, which `init` may edit. oxccl's model has none of them.
type Constants = [f64; 144];

/// The number of NVLink domains, and the fewest and the most ranks in one.
type Domains = [c_int; 3];

#[derive(Clone, Copy)]
#[repr(C)]
union Init {
    /// Takes the numbers of ranks and of hosts.
    v2: Option<unsafe extern "C" fn(usize, usize, Logger, Out) -> Status>,
    /// Takes the communicator's id before those.
    v5: Option<
        unsafe extern "C" fn(
            Out,
            u64,
            usize,
            usize,
            Logger,
            *mut Domains,
            *mut Constants,
        ) -> Status,
    >,
}

type Int = *mut c_int;

/// Each version starts with the context, the function and the bytes, and ends with the channels.
#[derive(Clone, Copy)]
#[repr(C)]
union GetCollInfo {
    /// Takes whether CollNet and NVLS are supported and the number of operations, and returns an
    /// algorithm and a protocol.
    v2: Option<
        unsafe extern "C" fn(Opaque, c_int, usize, c_int, c_int, c_int, Int, Int, Int) -> Status,
    >,
    /// Takes the number of operations, the table and its dimensions.
    v3: Option<
        unsafe extern "C" fn(
            Opaque,
            c_int,
            usize,
            c_int,
            *mut CostTable,
            c_int,
            c_int,
            Int,
        ) -> Status,
    >,
    /// Also takes whether the buffers are registered.
    v4: Option<
        unsafe extern "C" fn(
            Opaque,
            c_int,
            usize,
            c_int,
            *mut CostTable,
            c_int,
            c_int,
            c_int,
            Int,
        ) -> Status,
    >,
}

/// The part of the exported table that all versions have.
#[derive(Clone, Copy)]
#[repr(C)]
struct Functions {
    name: *const c_char,
    init: Init,
    get_coll_info: GetCollInfo,
    finalize: Option<unsafe extern "C" fn(Opaque) -> Status>,
}

#[derive(Clone, Copy)]
pub(crate) struct TunerTable {
    functions: Functions,
    version: u8,
}

// SAFETY: the table holds only functions, and a name that is not read.
unsafe impl Send for TunerTable {}
// SAFETY: as above.
unsafe impl Sync for TunerTable {}

impl TunerTable {
    pub(crate) fn read(ExportedTable { table, version }: ExportedTable) -> Self {
        // SAFETY: the symbol's name says that it is a tuner's table.
        Self { functions: unsafe { table.cast::<Functions>().read() }, version }
    }
}

/// A tuner that has been initialised for one communicator.
pub(crate) struct TunerInstance {
    table: TunerTable,
    /// Locked, because NCCL makes one call at a time on a communicator.
    context: Mutex<Opaque>,
    /// The tuner may keep pointers to these.
    _arguments: Box<UnsafeCell<(Domains, Constants)>>,
}

// SAFETY: only the tuner uses the context and the arguments, and NCCL calls it on any thread.
unsafe impl Send for TunerInstance {}
// SAFETY: as above, and the lock keeps its calls apart.
unsafe impl Sync for TunerInstance {}

impl TunerInstance {
    pub(crate) fn start(
        table: TunerTable,
        logger: Logger,
        communicator: &CommunicatorInfo<'_>,
    ) -> Result<Self> {
        let (ranks, hosts) = (communicator.size(), communicator.host_count());
        let mut per_host = vec![0; hosts];
        communicator.hosts().iter().for_each(|&host| per_host[host as usize] += 1);
        let [fewest, most] =
            [per_host.iter().min(), per_host.iter().max()].map(|it| *it.unwrap_or(&0));
        let arguments = Box::new(UnsafeCell::new(([hosts as c_int, fewest, most], [0.0; _])));
        let mut context = null_mut();
        let init = table.functions.init;
        // SAFETY: each union field matches the table's version, and the arguments outlive the
        // context.
        TUNER.call("init", || unsafe {
            let (domains, constants) =
                (&raw mut (*arguments.get()).0, &raw mut (*arguments.get()).1);
            Some(match table.version {
                ..5 => init.v2?(ranks, hosts, logger, &mut context),
                5.. => init.v5?(
                    &mut context,
                    communicator.hash,
                    ranks,
                    hosts,
                    logger,
                    domains,
                    constants,
                ),
            })
        })?;
        Ok(Self { table, context: Mutex::new(context), _arguments: arguments })
    }

    /// Has the tuner edit the `costs` of one call. Its choice of channels is ignored.
    pub(crate) fn edit(
        &self,
        function: c_int,
        bytes: usize,
        mut costs: CostTable,
    ) -> Result<CostTable> {
        let context = lock(&self.context);
        let get = self.table.functions.get_coll_info;
        let (rows, columns) = (ALGORITHMS as c_int, PROTOCOLS as c_int);
        let (mut algorithm, mut protocol, mut channels) = (-1, -1, 0);
        // SAFETY: each union field matches the table's version.
        TUNER.call("getCollInfo", || unsafe {
            Some(match self.table.version {
                ..3 => get.v2?(
                    *context,
                    function,
                    bytes,
                    0,
                    0,
                    1,
                    &mut algorithm,
                    &mut protocol,
                    &mut channels,
                ),
                3 => {
                    get.v3?(*context, function, bytes, 1, &mut costs, rows, columns, &mut channels)
                }
                4.. => get.v4?(
                    *context,
                    function,
                    bytes,
                    1,
                    &mut costs,
                    rows,
                    columns,
                    0,
                    &mut channels,
                ),
            })
        })?;
        // Version 2 names one cell, which NCCL then makes the cheapest.
        let cell = costs.get_mut(algorithm as usize).and_then(|row| row.get_mut(protocol as usize));
        cell.into_iter().filter(|cell| **cell != IGNORED).for_each(|cell| *cell = 0.0);
        Ok(costs)
    }
}

impl Drop for TunerInstance {
    fn drop(&mut self) {
        let context = *lock(&self.context);
        // SAFETY: `init` made the context, which is not used again.
        let finalize = || Some(unsafe { self.table.functions.finalize?(context) });
        TUNER.log_close_error(TUNER.call("finalize", finalize));
    }
}
