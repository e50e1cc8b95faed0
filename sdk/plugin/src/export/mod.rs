//! Exports a plugin's [`Net`](crate::Net) as an NCCL network plugin.
//!
//! The functions that NCCL calls rely on *NCCL's plugin contract*: each pointer is valid as the
//! [`NetTable`] describes, and each object is one that this module created and has not closed. That
//! contract is the safety condition of every `unsafe` function here.

mod connection;
mod host;
mod network;
mod setup;
#[cfg(test)]
mod tests;

use std::{
    ffi::{CStr, c_int},
    ptr::null_mut,
};

use oxccl_nccl_abi::*;

use self::{connection::*, network::*, setup::*};
use crate::{Error, Plugin, Result, bridge::catch_panic};

/// Identifies a plugin to `table` by type, because C functions cannot capture values.
pub trait Exported {
    /// The plugin whose network is exported.
    fn plugin() -> Plugin;
}

/// Runs one of NCCL's calls. An error or a panic goes to NCCL's log.
fn run_exported(call: impl FnOnce() -> Result<()>) -> Status {
    let Err(text) = catch_panic("export", call).into_result() else { return SUCCESS };
    host::log(LOG_WARN, &text);
    SYSTEM_ERROR
}

/// Converts the result of a stable trait's method.
fn checked<T>(outcome: oxccl_abi::Outcome<T>) -> Result<T> {
    outcome.into_result().map_err(Error::new)
}

/// Passes ownership of an object to NCCL. `None` becomes null.
fn into_opaque<T>(object: Option<Box<T>>) -> Opaque {
    object.map_or(null_mut(), |object| Box::into_raw(object).cast())
}

/// Drops an object from [`into_opaque`].
unsafe extern "C" fn close<T>(object: Opaque) -> Status {
    run_exported(|| {
        // SAFETY: NCCL's plugin contract guarantees that `object` is a `T` from `into_opaque`,
        // closed once.
        drop((!object.is_null()).then(|| unsafe { Box::from_raw(object.cast::<T>()) }));
        Ok(())
    })
}

/// Defines a C function with one version's arguments, whose body is shared by all versions.
macro_rules! versioned_fn {
    (|$($argument:tt: $type:ty),*| $call:expr) => {{
        unsafe extern "C" fn versioned_fn($($argument: $type),*) -> Status {
            // SAFETY: NCCL's plugin contract is the safety condition of every function that is
            // wrapped here.
            run_exported(|| unsafe { $call })
        }
        Some(versioned_fn as _)
    }};
}

unsafe extern "C" fn init_v6<E: Exported>(log: Option<Logger>) -> Status {
    run_exported(|| start(E::plugin, log))
}

unsafe extern "C" fn init_v10<E: Exported>(log: Option<Logger>, _: Option<Profiler>) -> Status {
    run_exported(|| start(E::plugin, log))
}

unsafe extern "C" fn init_v11<E: Exported>(
    context: Out,
    _: u64,
    _: *mut NetConfig,
    log: Option<Logger>,
    _: Option<Profiler>,
) -> Status {
    // SAFETY: NCCL's plugin contract guarantees that `context` is writable.
    unsafe { context.write(null_mut()) };
    run_exported(|| start(E::plugin, log))
}

/// The table of one version, for the network of the plugin `E`, which NCCL knows as `name`.
pub const fn table<E: Exported, const VERSION: u8>(name: &'static CStr) -> NetTable {
    NetTable {
        name: name.as_ptr(),
        init: match VERSION {
            ..10 => Init { v6: Some(init_v6::<E>) },
            10 => Init { v10: Some(init_v10::<E>) },
            11.. => Init { v11: Some(init_v11::<E>) },
        },
        devices: versioned_fn!(|count: *mut c_int| devices(count)),
        properties: Some(properties::<VERSION>),
        listen: listen_fn(VERSION),
        connect: connect_fn(VERSION),
        accept: match VERSION {
            ..7 => Accept { v6: versioned_fn!(|listener: Opaque, out: Out| accept(listener, out)) },
            7.. => Accept {
                v7: versioned_fn!(|listener: Opaque, out: Out, _: Out| accept(listener, out)),
            },
        },
        register: register_fn(VERSION),
        register_dma_buf: Some(register_dma_buf),
        deregister: versioned_fn!(|comm: Opaque, region: Opaque| deregister(comm, region)),
        send: send_fn(VERSION),
        receive: receive_fn(VERSION),
        flush: Some(flush),
        test: versioned_fn!(|request: Opaque, done: *mut c_int, size: *mut c_int| test(
            request, done, size
        )),
        close_send: Some(close::<NcclConnection>),
        close_receive: Some(close::<NcclConnection>),
        close_listen: Some(close::<NcclListener>),
        offload: [0; 2],
        fuse: 0,
        finalize: Some(finalize),
        hint: 0,
    }
}

#[rustfmt::skip]
const fn listen_fn(version: u8) -> Listen {
    match version {
        ..11 => Listen { v6: versioned_fn!(|d: c_int, h: *mut u8, out: Out| listen(d, h, out)) },
        11.. => Listen {
            v11: versioned_fn!(|_: Opaque, d: c_int, h: *mut u8, out: Out| listen(d, h, out)),
        },
    }
}

#[rustfmt::skip]
const fn connect_fn(version: u8) -> Connect {
    match version {
        ..7 => Connect { v6: versioned_fn!(|d: c_int, h: *mut u8, out: Out| connect(d, h, out)) },
        7..10 => Connect { v7: versioned_fn!(|d: c_int, h: *mut u8, out: Out, _: Out| connect(d, h, out)) },
        10 => Connect {
            v10: versioned_fn!(|d: c_int, _: *mut NetConfig, h: *mut u8, out: Out, _: Out| connect(d, h, out)),
        },
        11.. => Connect {
            v11: versioned_fn!(|_: Opaque, d: c_int, h: *mut u8, out: Out, _: Out| connect(d, h, out)),
        },
    }
}

#[rustfmt::skip]
const fn register_fn(version: u8) -> Register {
    match version {
        ..8 => Register {
            v6: versioned_fn!(|comm: Opaque, at: *mut u8, size: c_int, kind: c_int, out: Out|
                register(comm, at, size.try_into()?, kind, out)),
        },
        8.. => Register {
            v8: versioned_fn!(|comm: Opaque, at: *mut u8, size: usize, kind: c_int, out: Out|
                register(comm, at, size, kind, out)),
        },
    }
}

/// Ignores the tag, which only tells apart the buffers of a grouped receive. Those are not offered.
#[rustfmt::skip]
const fn send_fn(version: u8) -> StartSend {
    match version {
        ..9 => StartSend {
            v6: versioned_fn!(|comm: Opaque, at: *mut u8, size: c_int, _: c_int, region: Opaque,
                       out: Out|
                post(comm, at, size.try_into()?, region, out)),
        },
        9 => StartSend {
            v9: versioned_fn!(|comm: Opaque, at: *mut u8, size: usize, _: c_int, region: Opaque,
                       out: Out|
                post(comm, at, size, region, out)),
        },
        10.. => StartSend {
            v10: versioned_fn!(|comm: Opaque, at: *mut u8, size: usize, _: c_int, region: Opaque,
                        _: Opaque, out: Out|
                post(comm, at, size, region, out)),
        },
    }
}

#[rustfmt::skip]
const fn receive_fn(version: u8) -> StartReceive {
    match version {
        ..9 => StartReceive {
            v6: versioned_fn!(|comm: Opaque, count: c_int, at: *mut *mut u8, size: *mut c_int,
                       _: *mut c_int, region: *mut Opaque, out: Out|
                check_single_buffer(count).and_then(|()| post(comm, *at, (*size).try_into()?, *region, out))),
        },
        9 => StartReceive {
            v9: versioned_fn!(|comm: Opaque, count: c_int, at: *mut *mut u8, size: *mut usize,
                       _: *mut c_int, region: *mut Opaque, out: Out|
                check_single_buffer(count).and_then(|()| post(comm, *at, *size, *region, out))),
        },
        10.. => StartReceive {
            v10: versioned_fn!(|comm: Opaque, count: c_int, at: *mut *mut u8, size: *mut usize,
                        _: *mut c_int, region: *mut Opaque, _: *mut Opaque, out: Out|
                check_single_buffer(count).and_then(|()| post(comm, *at, *size, *region, out))),
        },
    }
}

/// Defines and exports every version's table. [`plugin!`](crate::plugin!) calls it.
#[doc(hidden)]
#[macro_export]
macro_rules! __export_to_nccl {
    (for $exported:ty, $condition:meta, $name:expr, $($version:literal)+) => {$(
        const _: () = {
            #[allow(dead_code)]
            #[cfg_attr($condition, unsafe(export_name = concat!("ncclNetPlugin_v", $version)))]
            static TABLE: $crate::__private::NetTable =
                $crate::__private::table::<$exported, $version>($name);
        };
    )+};
    ($plugin:expr, $condition:meta, $name:expr) => {
        const _: () = {
            struct __Exported;
            impl $crate::__private::Exported for __Exported {
                fn plugin() -> $crate::Plugin {
                    $plugin
                }
            }
            $crate::__export_to_nccl!(for __Exported, $condition, $name, 6 7 8 9 10 11 12);
        };
    };
}
