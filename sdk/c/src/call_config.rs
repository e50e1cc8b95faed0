//! Applies `ncclCollConfig_t`, the configuration of one collective call.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
};

use oxccl::untyped::Collective;

use crate::{
    backends::Backends,
    events,
    result::{ApiError, Result},
    versioned::{self, StructHeader},
};

/// NCCL's families of kernels that oxccl does not have, which a selection may exclude.
const FOREIGN_ALGORITHMS: &[&str] = &["symk"];

/// The fields with a leading underscore tune NCCL's kernels or feed its plugins, and never change a
/// result.
#[repr(C)]
pub(crate) struct RawCallConfig {
    _header: StructHeader,
    _extensions: *const c_void,
    _kernel_shape: [c_int; 4],
    algorithms: *const c_char,
    forces_algorithms: c_int,
    _cta_policy: c_int,
    _profiler_tag: u64,
    launch_event: *mut c_void,
}

const DEFAULTS: RawCallConfig = RawCallConfig {
    _header: StructHeader { size: 0, magic: 0, version: 0 },
    _extensions: ptr::null(),
    _kernel_shape: [0; 4],
    algorithms: ptr::null(),
    forces_algorithms: 1,
    _cta_policy: 0,
    _profiler_tag: 0,
    launch_event: ptr::null_mut(),
};

/// Checks that a call can be made as `config` asks, and records its launch event.
///
/// # Safety
/// `config` must point to a header and to as many bytes as the header says. Its event and `stream`
/// must belong to the rank's GPU.
#[cold]
pub(crate) unsafe fn apply(
    config: *const RawCallConfig,
    collective: Collective,
    backends: &Backends,
    stream: *mut c_void,
) -> Result<()> {
    // SAFETY: the caller guarantees the size, and any bytes are a valid `RawCallConfig`.
    let config = unsafe { versioned::read(config, DEFAULTS) }.ok_or_else(|| {
        ApiError::argument("config was not initialised with NCCL_COLLCONFIG_INITIALIZER")
    })?;
    match config.forces_algorithms {
        1 if !config.algorithms.is_null() => {
            // SAFETY: `nccl.h` requires `algSelection` to be a C string.
            let selection = unsafe { CStr::from_ptr(config.algorithms) };
            check_selection(&selection.to_string_lossy(), collective, backends)?;
        }
        0 | 1 => {}
        other => {
            let text = format!("config's forceAlgSelection is {other}, not 0 or 1");
            return Err(ApiError::argument(text));
        }
    }
    if config.launch_event.is_null() {
        return Ok(());
    }
    let no_gpu = || ApiError::argument("config has a launchCompletionEvent, and the rank no GPU");
    // NCCL also records the event before the launch where the driver cannot record it during the
    // launch. Recording it afterwards would make its waiters wait for the peers.
    // SAFETY: the caller guarantees the event and the stream.
    unsafe { events::record(backends.gpu().ok_or_else(no_gpu)?, config.launch_event, stream) }
}

/// A communicator's algorithms are fixed when it is created. A selection is accepted only if it
/// allows all of them, so that whether a call succeeds does not depend on its size.
fn check_selection(selection: &str, collective: Collective, backends: &Backends) -> Result<()> {
    let chooser = backends.world.planner().chooser;
    let problem = match chooser.stays_within(selection, FOREIGN_ALGORITHMS, collective) {
        Ok(true) => return Ok(()),
        Ok(false) => "oxccl cannot select algorithms for one call".into(),
        Err(why) => why,
    };
    Err(ApiError::argument(format!(
        "config's algSelection is {selection:?}, but {problem}. Select them with NCCL_ALGO, or set \
         forceAlgSelection to 0"
    )))
}
