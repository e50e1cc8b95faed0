//! Forwards a plugin's log lines to the runtime, and turns its failures into errors.
//!
//! A plugin explains a failure by logging a warning just before it returns an error code. That
//! warning becomes the error's text instead of being logged, since the runtime may still recover.

use std::{
    cell::RefCell,
    ffi::{CStr, c_char, c_int, c_ulong},
    sync::Mutex,
};

use oxccl_nccl_abi::{LOG_ABORT, LOG_TRACE, LOG_WARN, Logger, SUCCESS, Status};
use oxccl_sdk::{Error, Host, LogLevel, PerProcess, Result, lock};

unsafe extern "C" {
    safe fn oxccl_nccl_set_sink(sink: unsafe extern "C" fn(c_int, *const c_char));
    fn oxccl_nccl_log(_: c_int, _: c_ulong, _: *const c_char, _: c_int, _: *const c_char, ...);
}

/// The logger does not know which rank a line is for, so the latest host gets them all.
static HOST: PerProcess<Mutex<Option<Host>>> = PerProcess::new();

thread_local! {
    /// While this thread is in a plugin's function, the warnings that the plugin has logged.
    static WARNINGS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Returns the logger for plugins, which from now on writes to `host`.
pub(crate) fn logger(host: &Host) -> Logger {
    *lock(HOST.get()) = Some(host.clone());
    oxccl_nccl_set_sink(sink);
    oxccl_nccl_log
}

pub(crate) fn log(level: LogLevel, text: &str) {
    let host = lock(HOST.get()).clone();
    host.inspect(|host| host.log(level, text));
}

unsafe extern "C" fn sink(level: c_int, text: *const c_char) {
    // SAFETY: `oxccl_nccl_log` passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let text = text.trim();
    let keep = |kept: &RefCell<Option<Vec<_>>>| {
        kept.borrow_mut().as_mut().map(|list| list.push(text.into()))
    };
    match level {
        LOG_WARN | LOG_ABORT if WARNINGS.try_with(keep) == Ok(Some(())) => {}
        LOG_WARN | LOG_ABORT => log(LogLevel::WARN, text),
        LOG_TRACE => log(LogLevel::TRACE, text),
        _ => log(LogLevel::INFO, text),
    }
}

/// Runs the plugin function named `name`. `function` returns `None` if its slot is null.
#[inline]
pub(crate) fn call(name: &str, function: impl FnOnce() -> Option<Status>) -> Result<()> {
    // An exiting thread has lost its list, so its warnings go directly to the log.
    let swap = |list| WARNINGS.try_with(|kept| kept.replace(list)).ok().flatten();
    swap(Some(Vec::new()));
    let status = function();
    let warnings = swap(None).unwrap_or_default();
    match status {
        Some(SUCCESS) => {
            warnings.iter().for_each(|text| log(LogLevel::WARN, text));
            Ok(())
        }
        Some(status) => {
            let failure = format!("its {name} failed with {}", status_name(status));
            Err(Error::new([vec![failure], warnings].concat().join(": ")))
        }
        None => Err(Error::new(format!("it has no {name} function"))),
    }
}

/// Logs a failure to close something. No caller can act on it.
pub(crate) fn log_close_error(closed: Result<()>) {
    if let Err(error) = closed {
        log(LogLevel::INFO, &error.to_string());
    }
}

fn status_name(status: Status) -> String {
    let name = match status {
        1 => "ncclUnhandledCudaError",
        2 => "ncclSystemError",
        3 => "ncclInternalError",
        4 => "ncclInvalidArgument",
        5 => "ncclInvalidUsage",
        6 => "ncclRemoteError",
        _ => return format!("code {status}"),
    };
    name.into()
}
