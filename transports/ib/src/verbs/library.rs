//! Loads libibverbs at run time, so that the plugin also loads on a host that lacks it.
//!
//! rdma-sys gives the types, and the inline functions that post and poll through a provider's own
//! table. A call to any other of its functions would link the plugin to the library.

use std::{
    ffi::{c_int, c_uint, c_void},
    mem::ManuallyDrop,
};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use oxccl_sdk::{Error, Result};
use rdma_sys::*;

const FILE: &str = "libibverbs.so.1";

/// Declares [`Verbs`], with a field for each function that has the function's name.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of libibverbs.
        #[derive(Clone, Copy)]
        pub(crate) struct Verbs {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        // Checks each type against verbs.h. An unused constant leaves no reference to a symbol.
        const _: Verbs = Verbs { $($name,)* };

        impl Verbs {
            /// # Safety
            /// `library` must be libibverbs, and must stay loaded.
            unsafe fn bind(library: &Library) -> Result<Self> {
                // SAFETY: each field has the type that verbs.h declares.
                unsafe { Ok(Self { $($name: function(library, stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    ibv_is_fork_initialized() -> ibv_fork_status;
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(
        *mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int
    ) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

impl Verbs {
    /// Loads the library, and never unloads it: its providers cannot be unloaded with it.
    pub(crate) fn load() -> Result<Self> {
        // SAFETY: the library is as trusted as the system, and is never unloaded.
        unsafe {
            let library = Library::open(Some(FILE), RTLD_NOW | RTLD_LOCAL)
                .map_err(|error| Error::new(format!("cannot load rdma-core's library: {error}")))?;
            Self::bind(&ManuallyDrop::new(library))
        }
    }
}

/// # Safety
/// `F` must be the type of a pointer to the function `name`.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller guarantees the type.
    let symbol = unsafe { library.get::<F>(name.as_bytes()) }.map_err(|_| {
        Error::new(format!("{FILE} is too old: it lacks {name}. Install rdma-core 35 or newer"))
    })?;
    Ok(*symbol)
}
