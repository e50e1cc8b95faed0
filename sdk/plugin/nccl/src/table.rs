//! The table of functions that a plugin exports.
//!
//! Later versions only append slots, but they also change what some slots take. Such a slot is a
//! union, whose fields are named for the first version that has each form.

use std::{
    ffi::{c_char, c_int, c_void},
    mem::{self, offset_of},
    ptr,
};

use super::{Config, Logger, Opaque, Profiler, Status};

/// A function that a plugin may have left null.
macro_rules! slot {
    ($($argument:ty),* $(,)?) => { Option<unsafe extern "C" fn($($argument),*) -> Status> };
}

/// Where a function puts an object that it makes.
pub type Out = *mut Opaque;

#[repr(C)]
pub union Init {
    pub v6: slot!(Option<Logger>),
    pub v10: slot!(Option<Logger>, Option<Profiler>),
    /// The context that it makes, and the communicator's number, come first.
    pub v11: slot!(Out, u64, *mut Config, Option<Logger>, Option<Profiler>),
}

/// A device, the handle to fill in, and the listener that it makes.
#[repr(C)]
pub union Listen {
    pub v6: slot!(c_int, *mut u8, Out),
    /// The context comes first.
    pub v11: slot!(Opaque, c_int, *mut u8, Out),
}

/// A device, a listener's handle, and the connection, which is null until there is one.
#[repr(C)]
pub union Connect {
    pub v6: slot!(c_int, *mut u8, Out),
    /// A place for the connection's form on a GPU comes last.
    pub v7: slot!(c_int, *mut u8, Out, Out),
    pub v10: slot!(c_int, *mut Config, *mut u8, Out, Out),
    /// The context comes first.
    pub v11: slot!(Opaque, c_int, *mut u8, Out, Out),
}

/// A listener, and the connection as for [`Connect`].
#[repr(C)]
pub union Accept {
    pub v6: slot!(Opaque, Out),
    pub v7: slot!(Opaque, Out, Out),
}

/// A connection, an address, size and kind, and the registration that it makes.
#[repr(C)]
pub union Register {
    pub v6: slot!(Opaque, *mut u8, c_int, c_int, Out),
    pub v8: slot!(Opaque, *mut u8, usize, c_int, Out),
}

/// A connection, an address, size, tag and registration, and the request, which is null if the
/// caller must try again.
#[repr(C)]
pub union StartSend {
    pub v6: slot!(Opaque, *mut u8, c_int, c_int, Opaque, Out),
    pub v9: slot!(Opaque, *mut u8, usize, c_int, Opaque, Out),
    /// The profiler's event comes before the request.
    pub v10: slot!(Opaque, *mut u8, usize, c_int, Opaque, Opaque, Out),
}

/// As [`StartSend`], but with a count of buffers and an array for each of their details.
#[repr(C)]
pub union StartReceive {
    pub v6: slot!(Opaque, c_int, *mut *mut u8, *mut c_int, *mut c_int, *mut Opaque, Out),
    pub v9: slot!(Opaque, c_int, *mut *mut u8, *mut usize, *mut c_int, *mut Opaque, Out),
    pub v10:
        slot!(Opaque, c_int, *mut *mut u8, *mut usize, *mut c_int, *mut Opaque, *mut Opaque, Out),
}

/// `ncclNet_vN_t`.
#[repr(C)]
pub struct Table {
    pub name: *const c_char,
    pub init: Init,
    pub devices: slot!(*mut c_int),
    /// Fills in a device's [`Properties`](super::Properties), as this version lays them out.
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
    /// A request, whether it is done, and its size unless that is null. One that is done is gone.
    pub test: slot!(Opaque, *mut c_int, *mut c_int),
    pub close_send: slot!(Opaque),
    pub close_receive: slot!(Opaque),
    pub close_listen: slot!(Opaque),
    /// Two functions for plugins that do part of their work in NCCL's GPU kernels.
    pub offload: [usize; 2],
    /// A function that fuses devices.
    pub fuse: usize,
    /// Ends the context that `init` made.
    pub finalize: slot!(Opaque),
    /// A function that takes hints on the traffic to come.
    pub hint: usize,
}

// SAFETY: it holds functions and a name that nobody writes.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Table {
    /// How much of the table a version has.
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
        // SAFETY: zero is valid in every slot, and the caller vouches for that many bytes.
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
    fn the_table_lies_as_in_nccl() {
        let sizes: Vec<_> = VERSIONS.map(Table::size).collect();
        assert_eq!(sizes, [136, 152, 152, 160, 160, 176, 176]);
        macro_rules! offsets {
            ($($slot:ident)*) => { [$(offset_of!(Table, $slot)),*] };
        }
        let in_order = offsets!(
            name init devices properties listen connect accept register register_dma_buf
            deregister send receive flush test close_send close_receive close_listen
        );
        assert_eq!(in_order, std::array::from_fn(|slot| 8 * slot));
        assert_eq!(offset_of!(Table, finalize), 160);
    }
}
