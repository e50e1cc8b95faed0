//! The table of functions that an NCCL network plugin exports.
//!
//! Later versions append slots, and also change the arguments of some slots. Such a slot is a
//! union, whose fields are named after the first version with each signature.

use std::{
    ffi::{c_char, c_int, c_void},
    mem::{self, offset_of},
    ptr,
};

use super::{Logger, NetConfig, Opaque, Profiler, Status};

/// A function that a plugin may have left null.
macro_rules! slot {
    ($($argument:ty),* $(,)?) => { Option<unsafe extern "C" fn($($argument),*) -> Status> };
}

/// An output parameter for an object that the function creates.
pub type Out = *mut Opaque;

#[repr(C)]
pub union Init {
    pub v6: slot!(Option<Logger>),
    pub v10: slot!(Option<Logger>, Option<Profiler>),
    /// The first arguments are the context to create and the communicator's id.
    pub v11: slot!(Out, u64, *mut NetConfig, Option<Logger>, Option<Profiler>),
}

/// Takes a device and the handle to fill in, and creates a listener.
#[repr(C)]
pub union Listen {
    pub v6: slot!(c_int, *mut u8, Out),
    /// The context comes first.
    pub v11: slot!(Opaque, c_int, *mut u8, Out),
}

/// Takes a device and a listener's handle, and creates a connection, or null if not ready yet.
#[repr(C)]
pub union Connect {
    pub v6: slot!(c_int, *mut u8, Out),
    /// The last argument receives the connection's GPU-side handle.
    pub v7: slot!(c_int, *mut u8, Out, Out),
    pub v10: slot!(c_int, *mut NetConfig, *mut u8, Out, Out),
    /// The context comes first.
    pub v11: slot!(Opaque, c_int, *mut u8, Out, Out),
}

/// Takes a listener, and creates a connection as [`Connect`] does.
#[repr(C)]
pub union Accept {
    pub v6: slot!(Opaque, Out),
    pub v7: slot!(Opaque, Out, Out),
}

/// Takes a connection, an address, a size and a memory kind, and creates a registration.
#[repr(C)]
pub union Register {
    pub v6: slot!(Opaque, *mut u8, c_int, c_int, Out),
    pub v8: slot!(Opaque, *mut u8, usize, c_int, Out),
}

/// Takes a connection, an address, a size, a tag and a registration. Creates a request, or null if
/// the caller must try again.
#[repr(C)]
pub union StartSend {
    pub v6: slot!(Opaque, *mut u8, c_int, c_int, Opaque, Out),
    pub v9: slot!(Opaque, *mut u8, usize, c_int, Opaque, Out),
    /// The profiler's event comes before the request.
    pub v10: slot!(Opaque, *mut u8, usize, c_int, Opaque, Opaque, Out),
}

/// Like [`StartSend`], but with a buffer count and an array for each per-buffer argument.
#[repr(C)]
pub union StartReceive {
    pub v6: slot!(Opaque, c_int, *mut *mut u8, *mut c_int, *mut c_int, *mut Opaque, Out),
    pub v9: slot!(Opaque, c_int, *mut *mut u8, *mut usize, *mut c_int, *mut Opaque, Out),
    pub v10:
        slot!(Opaque, c_int, *mut *mut u8, *mut usize, *mut c_int, *mut Opaque, *mut Opaque, Out),
}

/// `ncclNet_vN_t`.
#[repr(C)]
pub struct NetTable {
    pub name: *const c_char,
    pub init: Init,
    pub devices: slot!(*mut c_int),
    /// Fills in a device's [`NetDeviceProperties`](super::NetDeviceProperties), as this version
    /// lays them out.
    pub properties: slot!(c_int, *mut c_void),
    pub listen: Listen,
    pub connect: Connect,
    pub accept: Accept,
    pub register: Register,
    /// As `register`, with an offset and a descriptor after the kind.
    pub register_dma_buf: slot!(Opaque, *mut u8, usize, c_int, u64, c_int, Out),
    pub deregister: slot!(Opaque, Opaque),
    pub send: StartSend,
    pub receive: StartReceive,
    /// As `receive`, without tags. A null request means that there is nothing to wait for.
    pub flush: slot!(Opaque, c_int, *mut *mut u8, *mut c_int, *mut Opaque, Out),
    /// Takes a request, and stores whether it is done and, optionally, its size. A completed
    /// request is freed.
    pub test: slot!(Opaque, *mut c_int, *mut c_int),
    pub close_send: slot!(Opaque),
    pub close_receive: slot!(Opaque),
    pub close_listen: slot!(Opaque),
    /// Two functions for plugins that do part of their work in NCCL's GPU kernels.
    pub offload: [usize; 2],
    /// A function that fuses devices.
    pub fuse: usize,
    /// Destroys the context that `init` created.
    pub finalize: slot!(Opaque),
    /// A function that takes hints on the traffic to come.
    pub hint: usize,
}

// SAFETY: the table holds only function pointers and a name that is never written.
unsafe impl Send for NetTable {}
// SAFETY: the table holds only function pointers and a name that is never written.
unsafe impl Sync for NetTable {}

impl NetTable {
    /// The size of the table in `version`.
    const fn size(version: u8) -> usize {
        match version {
            ..7 => offset_of!(Self, offload),
            7..9 => offset_of!(Self, fuse),
            9..11 => offset_of!(Self, finalize),
            11.. => size_of::<Self>(),
        }
    }

    /// A copy of a plugin's table, with null in the slots that its version lacks.
    ///
    /// # Safety
    /// `source` must point to a table of that version.
    pub unsafe fn read(source: *const c_void, version: u8) -> Self {
        // SAFETY: zero is valid in every slot, and the caller guarantees that `source` has that
        // many bytes.
        unsafe {
            let mut table: Self = mem::zeroed();
            ptr::copy(source.cast::<u8>(), (&raw mut table).cast(), Self::size(version));
            table
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::VERSIONS;

    #[test]
    fn the_table_has_the_layout_of_nccl() {
        let sizes: Vec<_> = VERSIONS.map(NetTable::size).collect();
        assert_eq!(sizes, [136, 152, 152, 160, 160, 176, 176]);
        macro_rules! offsets {
            ($($slot:ident)*) => { [$(offset_of!(NetTable, $slot)),*] };
        }
        let in_order = offsets!(
            name init devices properties listen connect accept register register_dma_buf
            deregister send receive flush test close_send close_receive close_listen
        );
        assert_eq!(in_order, std::array::from_fn(|slot| 8 * slot));
        assert_eq!(offset_of!(NetTable, finalize), 160);
    }
}
