//! `ncclConfig_t`, of any of NCCL's versions.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint},
    mem::offset_of,
    os::unix::ffi::OsStrExt,
    ptr,
};

use oxccl::Config;

use crate::result::{Fault, Result};

const MAGIC: c_uint = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

/// What NCCL's growing structures start with.
#[repr(C)]
pub(crate) struct Preamble {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    version: c_uint,
}

/// As much of it as oxccl reads. A program built against an older header has less.
#[repr(C)]
pub(crate) struct RawConfig {
    preamble: Preamble,
    blocking: c_int,
    _kernel_shape: [c_int; 3],
    net_name: *const c_char,
    _split_share: c_int,
    traffic_class: c_int,
}

/// The first version with a traffic class. Before it, those bytes are padding.
const HAS_TRAFFIC_CLASS: c_uint = 22600;

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) blocking: bool,
    pub(crate) settings: Config,
}

impl Options {
    pub(crate) fn usual() -> Self {
        // NCCL has no deadline, so a program written for it has its own or wants none. A bad
        // setting is left for start-up to report.
        let mut settings = Config::new();
        if settings.0.settings().is_ok_and(|read| !read.timeout_is_set) {
            settings = settings.set("TIMEOUT", "0");
        }
        Self { blocking: true, settings }
    }

    /// These, with what `config` sets.
    ///
    /// # Safety
    /// It must be null, or point to a preamble and as many bytes as that says.
    pub(crate) unsafe fn with(mut self, config: *const RawConfig) -> Result<Self> {
        // SAFETY: the caller's promise.
        let Some(preamble) = (unsafe { config.cast::<Preamble>().as_ref() }) else {
            return Ok(self);
        };
        if preamble.magic != MAGIC || preamble.size < offset_of!(RawConfig, _kernel_shape) {
            return Err(Fault::argument("config did not start as NCCL_CONFIG_INITIALIZER"));
        }
        let mut own = RawConfig {
            preamble: Preamble { ..*preamble },
            blocking: UNSET,
            _kernel_shape: [UNSET; 3],
            net_name: ptr::null(),
            _split_share: UNSET,
            traffic_class: UNSET,
        };
        let size = preamble.size.min(size_of::<RawConfig>());
        // SAFETY: both have that many bytes, and any make a `RawConfig`.
        unsafe { ptr::copy_nonoverlapping(config.cast::<u8>(), (&raw mut own).cast(), size) };

        match own.blocking {
            UNSET => {}
            flag @ (0 | 1) => self.blocking = flag == 1,
            other => {
                return Err(Fault::argument(format!("config's blocking is {other}, not 0 or 1")));
            }
        }
        if !own.net_name.is_null() {
            // SAFETY: the header says that it is a string.
            let name = unsafe { CStr::from_ptr(own.net_name) };
            self.settings = self.settings.set("NET", OsStr::from_bytes(name.to_bytes()));
        }
        if preamble.version >= HAS_TRAFFIC_CLASS && own.traffic_class >= 0 {
            self.settings = self.settings.set("IB_TC", own.traffic_class.to_string());
        }
        Ok(self)
    }
}
