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

use crate::NcclKind;

unsafe extern "C" {
    safe fn oxccl_nccl_set_sink(sink: unsafe extern "C" fn(c_int, c_int, *const c_char));
    fn oxccl_nccl_log_net(_: c_int, _: c_ulong, _: Text, _: c_int, _: Text, ...);
    fn oxccl_nccl_log_tuner(_: c_int, _: c_ulong, _: Text, _: c_int, _: Text, ...);
    fn oxccl_nccl_log_profiler(_: c_int, _: c_ulong, _: Text, _: c_int, _: Text, ...);
}

type Text = *const c_char;

/// The kinds, as `log.c` numbers them.
const KINDS: [NcclKind; 3] = [NcclKind::Net, NcclKind::Tuner, NcclKind::Profiler];

/// A logger does not know which rank a line is for, so the latest host of its kind gets them all.
static HOSTS: PerProcess<Mutex<[Option<Host>; KINDS.len()]>> = PerProcess::new();

thread_local! {
    /// While this thread is in a plugin's function, the warnings that the plugin has logged.
    static WARNINGS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

unsafe extern "C" fn sink(kind: c_int, level: c_int, text: Text) {
    let kind = KINDS[kind as usize];
    // SAFETY: the loggers pass a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let text = text.trim();
    let keep = |kept: &RefCell<Option<Vec<_>>>| {
        kept.borrow_mut().as_mut().map(|list| list.push(text.into()))
    };
    match level {
        LOG_WARN | LOG_ABORT if WARNINGS.try_with(keep) == Ok(Some(())) => {}
        LOG_WARN | LOG_ABORT => kind.log(LogLevel::WARN, text),
        LOG_TRACE => kind.log(LogLevel::TRACE, text),
        _ => kind.log(LogLevel::INFO, text),
    }
}

impl NcclKind {
    /// Returns the logger for plugins of this kind, which from now on writes to `host`.
    pub fn logger(self, host: &Host) -> Logger {
        lock(HOSTS.get())[self as usize] = Some(host.clone());
        oxccl_nccl_set_sink(sink);
        match self {
            Self::Net => oxccl_nccl_log_net,
            Self::Tuner => oxccl_nccl_log_tuner,
            Self::Profiler => oxccl_nccl_log_profiler,
        }
    }

    /// Writes a line to the log.
    pub fn log(self, level: LogLevel, text: &str) {
        let host = lock(HOSTS.get())[self as usize].clone();
        host.inspect(|host| host.log(level, text));
    }

    /// Runs the plugin function named `name`. `function` returns `None` if its slot is null.
    #[inline]
    pub fn call(self, name: &str, function: impl FnOnce() -> Option<Status>) -> Result<()> {
        // An exiting thread has lost its list, so its warnings go directly to the log.
        let swap = |list| WARNINGS.try_with(|kept| kept.replace(list)).ok().flatten();
        swap(Some(Vec::new()));
        let status = function();
        let warnings = swap(None).unwrap_or_default();
        match status {
            Some(SUCCESS) => {
                warnings.iter().for_each(|text| self.log(LogLevel::WARN, text));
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
    pub fn log_close_error(self, closed: Result<()>) {
        if let Err(error) = closed {
            self.log(LogLevel::INFO, &error.to_string());
        }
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
