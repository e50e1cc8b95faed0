//! `ncclGroupStart` and `ncclGroupEnd`: the calls that a thread defers to the end of its group.

use std::{
    cell::{Cell, RefCell},
    ffi::c_uint,
    sync::Arc,
};

use oxccl::{
    Communicator,
    device::{self, StreamRef},
    inspect::Query,
    untyped::{Call, Collective, DataType},
};

use crate::{
    backends::Backend,
    comm::{Cleanup, Comm},
    result::{ApiError, Result, ResultCode, catch_panic, exported, exported_async, non_null},
    task::Task,
    versioned::StructHeader,
};

/// A call whose arguments are checked, and which has not started.
pub(crate) struct DeferredCall {
    pub(crate) call: Call<'static>,
    pub(crate) stream: StreamRef<'static>,
    pub(crate) is_on_gpu: bool,
    /// For the simulator: the collective (`None` for a send or receive), the type, and the length
    /// of the longer buffer.
    pub(crate) summary: (Option<Collective>, DataType, usize),
}

impl DeferredCall {
    /// The simulator's query for this call. A send or receive is modelled as a broadcast between
    /// two ranks.
    fn query(&self, comm: &Comm) -> Result<Query> {
        let world = &comm.backends()?.world;
        let (collective, data_type, len) = self.summary;
        let mut hosts: Vec<_> = (0..world.size()).map(|rank| world.host_name(rank)).collect();
        hosts.sort_unstable();
        hosts.dedup();
        let (collective, backends) =
            collective.map_or((Collective::BROADCAST, 2), |c| (c, world.size()));
        let mut query = Query::new(collective, backends);
        query.hosts = hosts.len().min(backends);
        query.rank = Some(0);
        query.bytes = len * data_type.size().unwrap_or(0);
        query.data_type = data_type;
        Ok(query)
    }
}

#[derive(Default)]
struct GroupState {
    calls: Vec<(Arc<Comm>, DeferredCall)>,
    tasks: Vec<Task>,
    cleanups: Vec<Cleanup>,
    /// The first error of a call in the group.
    first_error: Option<ApiError>,
}

thread_local! {
    /// The nesting depth of groups. It has no destructor, so calls still work while the thread
    /// exits.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static DEFERRED: RefCell<GroupState> = RefCell::default();
}

/// Runs the body of an exported `function` that may be in a group. An error also fails the group.
#[inline]
pub(crate) fn exported_in_group(
    function: &str,
    body: impl FnOnce() -> Result<ResultCode>,
) -> ResultCode {
    catch_panic(body).unwrap_or_else(|error| report_in_group(function, &error))
}

#[cold]
fn report_in_group(function: &str, error: &ApiError) -> ResultCode {
    if is_open() {
        let text = format!("{function}: {}", error.text).into();
        let note = |deferred: &RefCell<GroupState>| {
            deferred.borrow_mut().first_error.get_or_insert(ApiError { text, ..*error });
        };
        DEFERRED.try_with(note).ok();
    }
    error.report(function)
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

pub(crate) fn defer_call(comm: Arc<Comm>, request: DeferredCall) {
    DEFERRED.with_borrow_mut(|deferred| deferred.calls.push((comm, request)));
}

/// Starts `task` now, or at the end of the group if one is open.
pub(crate) fn begin(task: Task) -> Result<ResultCode> {
    if !is_open() {
        return Task::begin_all(vec![task]);
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.tasks.push(task));
    Ok(ResultCode::SUCCESS)
}

/// Runs `cleanup` now, or at the end of the group if one is open.
pub(crate) fn clean_up(cleanup: Cleanup) -> Result<()> {
    if !is_open() {
        return cleanup.run();
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.cleanups.push(cleanup));
    Ok(())
}

/// Closes a group. If it is the outermost group and no call in it failed, passes its calls to
/// `finish`. The group's clean-ups run afterwards in any case.
fn close<T>(
    finish: impl FnOnce(Vec<(Arc<Comm>, DeferredCall)>, Vec<Task>) -> Result<T>,
) -> Result<T> {
    let depth = DEPTH.get().checked_sub(1).ok_or_else(|| ApiError::usage("no group is open"))?;
    DEPTH.set(depth);
    let GroupState { calls, tasks, cleanups, first_error } =
        if depth == 0 { DEFERRED.take() } else { GroupState::default() };
    let outcome = first_error.map_or_else(|| finish(calls, tasks), Err);
    let cleaned = Vec::from_iter(cleanups.into_iter().map(Cleanup::run));
    outcome.and_then(|value| cleaned.into_iter().collect::<Result<()>>().map(|()| value))
}

fn run_calls(calls: &[(Arc<Comm>, DeferredCall)]) -> Result<()> {
    let backends = calls.iter().map(|(comm, request)| comm.callable()?.backend(request.is_on_gpu));
    let backends = backends.collect::<Result<Vec<_>>>()?;
    let mut on_host = oxccl::Group::new();
    let mut on_gpus = device::Group::new();
    for ((comm, request), backend) in calls.iter().zip(&backends) {
        let ranks: &Communicator = match backend {
            Backend::World(world) => world,
            Backend::HostPeer(peer) => peer,
            Backend::Gpu(on_gpu) => {
                on_gpus.add(on_gpu, request.stream, request.call);
                continue;
            }
        };
        comm.backends()?.wait_for(request.stream)?;
        // SAFETY: the buffers are host memory, which the caller leaves alone until the group has
        // ended.
        on_host.add(ranks, unsafe { request.call.on_host() });
    }
    // Enqueue the GPU calls first: that never waits, and the host calls may depend on them.
    on_gpus.enqueue()?;
    Ok(on_host.run()?)
}

fn end() -> Result<ResultCode> {
    close(|calls, tasks| {
        run_calls(&calls)?;
        Task::begin_all(tasks)
    })
}

/// Runs the body of an exported `function` in a group of its own.
#[cfg(rccl)]
pub(crate) fn exported_as_group(function: &str, body: impl FnOnce() -> Result<()>) -> ResultCode {
    ncclGroupStart();
    let code = exported_in_group(function, || body().map(|()| ResultCode::SUCCESS));
    let ended = exported_async(function, end);
    if code == ResultCode::SUCCESS { ended } else { code }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> ResultCode {
    DEPTH.set(DEPTH.get() + 1);
    ResultCode::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> ResultCode {
    exported_async("ncclGroupEnd", end)
}

#[repr(C)]
struct SimInfo {
    header: StructHeader,
    microseconds: f32,
}

const SIM_INFO_MAGIC: c_uint = 0x7468_5283;

#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(info: Option<&mut SimInfo>) -> ResultCode {
    exported("ncclGroupSimulateEnd", || {
        let calls = close(|calls, _| Ok(calls))?;
        let info = non_null("simInfo", info)?;
        if info.header.magic != SIM_INFO_MAGIC {
            return Err(ApiError::argument(
                "simInfo was not initialised with NCCL_SIM_INFO_INITIALIZER",
            ));
        }
        let predict = |(comm, request): &(Arc<Comm>, DeferredCall)| {
            Ok(comm.options.settings.inspect(&request.query(comm)?)?.predicted_seconds)
        };
        info.microseconds = (calls.iter().map(predict).sum::<Result<f64>>()? * 1e6) as f32;
        Ok(())
    })
}
