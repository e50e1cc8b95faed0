//! Serves a plugin's [`Net`](crate::Net) to NCCL.
//!
//! The functions that NCCL calls trust it to keep its own contract: each pointer is valid for
//! what the [`Table`] says of it, and each object is one that this module made and has not closed.
//! That is the safety condition of every `unsafe` function here.

mod channel;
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

use self::{channel::*, network::*, setup::*};
use crate::{Error, Plugin, Result, bridge::guarded};

/// Names a plugin to `table`, whose functions can capture nothing.
pub trait Exported {
    /// The plugin whose network is exported.
    fn plugin() -> Plugin;
}

/// Runs one of NCCL's calls. An error, or a panic, goes to its log.
fn serve(call: impl FnOnce() -> Result<()>) -> Status {
    let Err(text) = guarded("export", call).into_result() else { return SUCCESS };
    host::log(LOG_WARN, &text);
    SYSTEM_ERROR
}

/// The result of a method of the stable traits.
fn checked<T>(outcome: oxccl_abi::Outcome<T>) -> Result<T> {
    outcome.into_result().map_err(Error::new)
}

/// Gives an object to NCCL, or null for none.
fn give<T>(object: Option<Box<T>>) -> Opaque {
    object.map_or(null_mut(), |object| Box::into_raw(object).cast())
}

/// Drops what [`give`] gave.
unsafe extern "C" fn close<T>(object: Opaque) -> Status {
    serve(|| {
        // SAFETY: NCCL's contract.
        drop((!object.is_null()).then(|| unsafe { Box::from_raw(object.cast::<T>()) }));
        Ok(())
    })
}

/// A function with one version's arguments, whose body makes the call that all versions share.
macro_rules! form {
    (|$($argument:tt: $type:ty),*| $call:expr) => {{
        unsafe extern "C" fn form($($argument: $type),*) -> Status {
            // SAFETY: NCCL's contract.
            serve(|| unsafe { $call })
        }
        Some(form as _)
    }};
}

unsafe extern "C" fn init_v6<E: Exported>(log: Option<Logger>) -> Status {
    serve(|| start(E::plugin, log))
}

unsafe extern "C" fn init_v10<E: Exported>(log: Option<Logger>, _: Option<Profiler>) -> Status {
    serve(|| start(E::plugin, log))
}

unsafe extern "C" fn init_v11<E: Exported>(
    context: Out,
    _: u64,
    _: *mut Config,
    log: Option<Logger>,
    _: Option<Profiler>,
) -> Status {
    // SAFETY: NCCL's contract.
    unsafe { context.write(null_mut()) };
    serve(|| start(E::plugin, log))
}

/// The table of one version, for the network of the plugin `E`, which NCCL knows as `name`.
pub const fn table<E: Exported, const VERSION: u8>(name: &'static CStr) -> Table {
    Table {
        name: name.as_ptr(),
        init: match VERSION {
            ..10 => Init { v6: Some(init_v6::<E>) },
            10 => Init { v10: Some(init_v10::<E>) },
            11.. => Init { v11: Some(init_v11::<E>) },
        },
        devices: form!(|count: *mut c_int| devices(count)),
        properties: Some(properties::<VERSION>),
        listen: listen_form(VERSION),
        connect: connect_form(VERSION),
        accept: match VERSION {
            ..7 => Accept { v6: form!(|listener: Opaque, out: Out| accept(listener, out)) },
            7.. => Accept { v7: form!(|listener: Opaque, out: Out, _: Out| accept(listener, out)) },
        },
        register: register_form(VERSION),
        register_dma_buf: Some(register_dma_buf),
        deregister: form!(|channel: Opaque, region: Opaque| deregister(channel, region)),
        send: send_form(VERSION),
        receive: receive_form(VERSION),
        flush: Some(flush),
        test: form!(|request: Opaque, done: *mut c_int, size: *mut c_int| test(
            request, done, size
        )),
        close_send: Some(close::<Channel>),
        close_receive: Some(close::<Channel>),
        close_listen: Some(close::<Waiting>),
        offload: [0; 2],
        fuse: 0,
        finalize: Some(finalize),
        hint: 0,
    }
}

#[rustfmt::skip]
const fn listen_form(version: u8) -> Listen {
    match version {
        ..11 => Listen { v6: form!(|d: c_int, h: *mut u8, out: Out| listen(d, h, out)) },
        11.. => Listen {
            v11: form!(|_: Opaque, d: c_int, h: *mut u8, out: Out| listen(d, h, out)),
        },
    }
}

#[rustfmt::skip]
const fn connect_form(version: u8) -> Connect {
    match version {
        ..7 => Connect { v6: form!(|d: c_int, h: *mut u8, out: Out| connect(d, h, out)) },
        7..10 => Connect { v7: form!(|d: c_int, h: *mut u8, out: Out, _: Out| connect(d, h, out)) },
        10 => Connect {
            v10: form!(|d: c_int, _: *mut Config, h: *mut u8, out: Out, _: Out| connect(d, h, out)),
        },
        11.. => Connect {
            v11: form!(|_: Opaque, d: c_int, h: *mut u8, out: Out, _: Out| connect(d, h, out)),
        },
    }
}

#[rustfmt::skip]
const fn register_form(version: u8) -> Register {
    match version {
        ..8 => Register {
            v6: form!(|channel: Opaque, at: *mut u8, size: c_int, kind: c_int, out: Out|
                register(channel, at, size.try_into()?, kind, out)),
        },
        8.. => Register {
            v8: form!(|channel: Opaque, at: *mut u8, size: usize, kind: c_int, out: Out|
                register(channel, at, size, kind, out)),
        },
    }
}

/// Tags tell apart the buffers of one receive, and each receive here has one.
#[rustfmt::skip]
const fn send_form(version: u8) -> StartSend {
    match version {
        ..9 => StartSend {
            v6: form!(|channel: Opaque, at: *mut u8, size: c_int, _: c_int, region: Opaque,
                       out: Out|
                post(channel, at, size.try_into()?, region, out)),
        },
        9 => StartSend {
            v9: form!(|channel: Opaque, at: *mut u8, size: usize, _: c_int, region: Opaque,
                       out: Out|
                post(channel, at, size, region, out)),
        },
        10.. => StartSend {
            v10: form!(|channel: Opaque, at: *mut u8, size: usize, _: c_int, region: Opaque,
                        _: Opaque, out: Out|
                post(channel, at, size, region, out)),
        },
    }
}

#[rustfmt::skip]
const fn receive_form(version: u8) -> StartReceive {
    match version {
        ..9 => StartReceive {
            v6: form!(|channel: Opaque, count: c_int, at: *mut *mut u8, size: *mut c_int,
                       _: *mut c_int, region: *mut Opaque, out: Out|
                single(count).and_then(|()| post(channel, *at, (*size).try_into()?, *region, out))),
        },
        9 => StartReceive {
            v9: form!(|channel: Opaque, count: c_int, at: *mut *mut u8, size: *mut usize,
                       _: *mut c_int, region: *mut Opaque, out: Out|
                single(count).and_then(|()| post(channel, *at, *size, *region, out))),
        },
        10.. => StartReceive {
            v10: form!(|channel: Opaque, count: c_int, at: *mut *mut u8, size: *mut usize,
                        _: *mut c_int, region: *mut Opaque, _: *mut Opaque, out: Out|
                single(count).and_then(|()| post(channel, *at, *size, *region, out))),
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
            static TABLE: $crate::__private::Table =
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
