//! The calls that a thread has put off until the end of its group.

use std::{
    cell::{Cell, RefCell},
    ffi::c_uint,
    sync::Arc,
};

use oxccl::device;

use crate::{
    calls::Request,
    comm::Comm,
    config::Preamble,
    founding::Founding,
    ranks::Side,
    result::{Code, Fault, Result, contained, exported, given, starting},
};

#[derive(Default)]
struct Deferred {
    requests: Vec<(Arc<Comm>, Request)>,
    foundings: Vec<Founding>,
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

/// Gives `founding` back unless a group is open.
pub(crate) fn defer_founding(founding: Founding) -> Option<Founding> {
    if !is_open() {
        return Some(founding);
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.foundings.push(founding));
    None
}

/// Closes a group, and gives its calls if it was the outermost.
fn close() -> Result<Deferred> {
    let depth = DEPTH.get().checked_sub(1).ok_or_else(|| Fault::usage("no group is open"))?;
    DEPTH.set(depth);
    let deferred = if depth == 0 { DEFERRED.take() } else { Deferred::default() };
    deferred.refused.clone().map_or(Ok(deferred), Err)
}

fn make(requests: &[(Arc<Comm>, Request)]) -> Result<()> {
    let (mut on_host, mut on_gpus) = (oxccl::Group::new(), device::Group::new());
    for (comm, request) in requests {
        match comm.callable()?.side(request.is_on_gpu) {
            // SAFETY: the buffers are the host's, and the caller's until the group has ended.
            Side::Host(world) => on_host.add(world, unsafe { request.call.on_host() }),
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
        let Deferred { requests, foundings, .. } = close()?;
        make(&requests)?;
        Founding::begin_all(foundings)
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
        let (Deferred { requests, .. }, info) = (close()?, given("simInfo", info)?);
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
