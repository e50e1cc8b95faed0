//! The calls that a thread has put off until the end of its group.

use std::{
    cell::{Cell, RefCell},
    ffi::c_uint,
    sync::Arc,
};

use oxccl::{
    device::{self, StreamRef},
    inspect::Query,
    untyped::{Call, Collective, DataType},
};

use crate::{
    comm::{Cleanup, Comm},
    config::Preamble,
    founding::Founding,
    ranks::Side,
    result::{Code, Fault, Result, contained, exported, given, starting},
};

/// A call whose buffers are known, and which has not begun.
pub(crate) struct Request {
    pub(crate) call: Call<'static>,
    pub(crate) stream: StreamRef<'static>,
    pub(crate) is_on_gpu: bool,
    /// The collective, or none for a send or receive; the type; and the longer buffer's length.
    pub(crate) outline: (Option<Collective>, DataType, usize),
}

impl Request {
    /// What to ask the simulator. A message is a broadcast between two ranks.
    fn query(&self, comm: &Comm) -> Result<Query> {
        let (world, (collective, data_type, len)) = (&comm.ranks()?.world, self.outline);
        let mut hosts: Vec<_> = (0..world.size()).map(|rank| world.host_name(rank)).collect();
        hosts.sort_unstable();
        hosts.dedup();
        let (collective, ranks) =
            collective.map_or((Collective::BROADCAST, 2), |c| (c, world.size()));
        let mut query = Query::new(collective, ranks);
        (query.hosts, query.rank) = (hosts.len().min(ranks), Some(0));
        (query.bytes, query.data_type) = (len * data_type.size().unwrap_or(0), data_type);
        Ok(query)
    }
}

#[derive(Default)]
struct Deferred {
    requests: Vec<(Arc<Comm>, Request)>,
    foundings: Vec<Founding>,
    cleanups: Vec<Cleanup>,
    /// The first call that was refused.
    refused: Option<Fault>,
}

thread_local! {
    /// How many groups are open. It has no destructor, so calls work while the thread exits.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static DEFERRED: RefCell<Deferred> = RefCell::default();
}

/// The body of an exported `function` that may be in a group, which then fails with it.
#[inline]
pub(crate) fn member(function: &str, body: impl FnOnce() -> Result<Code>) -> Code {
    contained(body).unwrap_or_else(|fault| {
        if is_open() {
            let text = format!("{function}: {}", fault.text).into();
            let note = |deferred: &RefCell<Deferred>| {
                deferred.borrow_mut().refused.get_or_insert(Fault { text, ..fault });
            };
            DEFERRED.try_with(note).ok();
        }
        fault.report(function)
    })
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

pub(crate) fn defer_request(comm: Arc<Comm>, request: Request) {
    DEFERRED.with_borrow_mut(|deferred| deferred.requests.push((comm, request)));
}

/// Begins `founding` now, or at the end of the group if one is open.
pub(crate) fn begin(founding: Founding) -> Result<Code> {
    if !is_open() {
        return Founding::begin_all(vec![founding]);
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.foundings.push(founding));
    Ok(Code::SUCCESS)
}

/// Runs `cleanup` now, or at the end of the group if one is open.
pub(crate) fn clean_up(cleanup: Cleanup) -> Result<()> {
    if !is_open() {
        return cleanup.run();
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.cleanups.push(cleanup));
    Ok(())
}

/// Closes a group. `finish` gets its calls if it was the outermost and none was refused, and its
/// clean-ups run afterwards in any case.
fn close<T>(
    finish: impl FnOnce(Vec<(Arc<Comm>, Request)>, Vec<Founding>) -> Result<T>,
) -> Result<T> {
    let depth = DEPTH.get().checked_sub(1).ok_or_else(|| Fault::usage("no group is open"))?;
    DEPTH.set(depth);
    let Deferred { requests, foundings, cleanups, refused } =
        if depth == 0 { DEFERRED.take() } else { Deferred::default() };
    let outcome = refused.map_or_else(|| finish(requests, foundings), Err);
    let cleaned = Vec::from_iter(cleanups.into_iter().map(Cleanup::run));
    outcome.and_then(|value| cleaned.into_iter().collect::<Result<()>>().map(|()| value))
}

fn make(requests: &[(Arc<Comm>, Request)]) -> Result<()> {
    let (mut on_host, mut on_gpus) = (oxccl::Group::new(), device::Group::new());
    for (comm, request) in requests {
        let ranks = comm.callable()?;
        match ranks.side(request.is_on_gpu) {
            Side::Host(world) => {
                ranks.wait_for(request.stream)?;
                // SAFETY: the buffers are the host's, and the caller's until the group has ended.
                on_host.add(world, unsafe { request.call.on_host() });
            }
            Side::Gpu(ranks) => on_gpus.add(ranks, request.stream, request.call),
        }
    }
    // Those on GPUs wait for nobody here, and those on the host may need them.
    on_gpus.enqueue()?;
    Ok(on_host.run()?)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    DEPTH.set(DEPTH.get() + 1);
    Code::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    starting("ncclGroupEnd", || {
        close(|requests, foundings| {
            make(&requests)?;
            Founding::begin_all(foundings)
        })
    })
}

#[repr(C)]
struct SimInfo {
    preamble: Preamble,
    microseconds: f32,
}

const SIM_INFO_MAGIC: c_uint = 0x7468_5283;

#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(info: Option<&mut SimInfo>) -> Code {
    exported("ncclGroupSimulateEnd", || {
        let requests = close(|requests, _| Ok(requests))?;
        let info = given("simInfo", info)?;
        if info.preamble.magic != SIM_INFO_MAGIC {
            return Err(Fault::argument("simInfo did not start as NCCL_SIM_INFO_INITIALIZER"));
        }
        let predict = |(comm, request): &(Arc<Comm>, Request)| {
            Ok(comm.options.settings.inspect(&request.query(comm)?)?.predicted_seconds)
        };
        info.microseconds = (requests.iter().map(predict).sum::<Result<f64>>()? * 1e6) as f32;
        Ok(())
    })
}
