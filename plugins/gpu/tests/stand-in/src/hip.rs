//! The entry points that only HIP has, as of ROCm 6.

use std::ffi::{c_char, c_int};

use crate::copy::{self, End};
use crate::export::Out;
use crate::machine::{self, LAST_ERROR, MULTIPROCESSORS, gpu};
use crate::memory;
use crate::status::{self, *};

#[repr(C)]
struct PointerAttributes {
    kind: u32,
    device: c_int,
    alias: u64,
    _rest: [u64; 2],
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: u32) -> *const c_char {
    status::text(code).unwrap_or(c"unknown error").as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> u32 {
    LAST_ERROR.take()
}

export! {
    hipGetDevice: (device: Out<c_int>) { device.set(machine::chosen()?.number) }
    hipSetDevice: (device: c_int) { gpu(device).map(|gpu| machine::choose(Some(gpu))) }
    hipDeviceGetAttribute: (value: Out<c_int>, attribute: u32, device: c_int) {
        gpu(device)?;
        require(attribute == 63, INVALID_VALUE)?;
        value.set(MULTIPROCESSORS as c_int)
    }
    hipDeviceEnablePeerAccess: (peer: c_int, flags: u32) { machine::current()?.enable_peer(gpu(peer)?, flags) }
    hipExtMallocWithFlags: (address: Out<u64>, size: usize, flags: u32) {
        require(flags <= 1, INVALID_VALUE)?;
        address.set(memory::allocate(size, false)?)
    }
    hipPointerGetAttributes: (attributes: Out<PointerAttributes>, address: u64) {
        require(address != 0, INVALID_VALUE)?;
        let memory::Description { kind, gpu: device, alias } = memory::describe(address);
        attributes.set(PointerAttributes { kind, device, alias, _rest: [0; 2] })
    }
    hipMemcpy: (to: u64, from: u64, size: usize, kind: u32) {
        // Only the kind that goes by the addresses.
        require(kind == 4, NOT_SUPPORTED)?;
        copy::now(End::either(to, size)?, End::either(from, size)?, size)
    }
}
