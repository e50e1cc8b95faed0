//! Allocating and registering buffers.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use oxccl::SharedBuffer;
use oxccl_os::lock;

use crate::{
    gpus::current_gpu,
    handle::CommHandle,
    registered::RegisteredBuffer,
    result::{ApiError, Out, Result, ResultCode, exported, non_null},
};

/// The owner of each allocation, by its address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(pointer: Out<'_, *mut c_void>, size: usize) -> ResultCode {
    exported("ncclMemAlloc", || {
        let pointer = non_null("ptr", pointer)?.write(ptr::null_mut());
        let (address, owner): (usize, Box<dyn Send>) = match current_gpu()? {
            _ if size == 0 => return Ok(()),
            Some(gpu) => {
                let buffer = gpu.allocate::<u8>(size)?;
                (buffer.address() as usize, Box::new(buffer))
            }
            None => {
                let mut buffer = SharedBuffer::<u8>::zeroed(size)?;
                (buffer.as_mut_ptr().expose_provenance(), Box::new(buffer))
            }
        };
        lock(&ALLOCATIONS).insert(address, owner);
        *pointer = ptr::with_exposed_provenance_mut(address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(pointer: *mut c_void) -> ResultCode {
    exported("ncclMemFree", || {
        // Freeing may wait for a GPU, so it happens outside the lock.
        let owner = lock(&ALLOCATIONS).remove(&pointer.addr());
        match owner.is_some() || pointer.is_null() {
            true => Ok(()),
            false => Err(ApiError::argument(format!("{pointer:?} is not from ncclMemAlloc"))),
        }
    })
}

/// # Safety
/// The buffer must stay allocated while it is registered.
unsafe fn register(
    comm: CommHandle,
    buffer: Option<NonNull<u8>>,
    size: usize,
    handle: Out<'_, usize>,
) -> Result<()> {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    let handle = non_null("the pointer for the handle", handle)?.write(0);
    let comm = comm.get()?;
    let buffer = non_null("buff", buffer)?.as_ptr();
    if isize::try_from(size).is_err() || buffer.addr().checked_add(size).is_none() {
        return Err(ApiError::argument(format!("a size of {size} is too large")));
    }
    // SAFETY: the caller guarantees that the buffer stays allocated while it is registered.
    let registered = unsafe { RegisteredBuffer::new(comm.backends()?, buffer, size) }?;
    *handle = NEXT.fetch_add(1, Relaxed);
    lock(&comm.registrations).insert(*handle, registered);
    Ok(())
}

fn deregister(comm: CommHandle, handle: usize) -> Result<()> {
    let registration = lock(&comm.get()?.registrations).remove(&handle);
    match registration.is_some() || handle == 0 {
        true => Ok(()),
        false => Err(not_registered()),
    }
}

fn not_registered() -> ApiError {
    ApiError::argument("the handle is not registered with this communicator")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRegister(
    comm: CommHandle,
    buffer: Option<NonNull<u8>>,
    size: usize,
    handle: Out<'_, usize>,
) -> ResultCode {
    // SAFETY: `nccl.h` requires the buffer to stay allocated until it is deregistered.
    exported("ncclCommRegister", || unsafe { register(comm, buffer, size, handle) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: CommHandle, handle: usize) -> ResultCode {
    exported("ncclCommDeregister", || deregister(comm, handle))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: CommHandle,
    buffer: Option<NonNull<u8>>,
    size: usize,
    window: Out<'_, usize>,
    _flags: c_int,
) -> ResultCode {
    // SAFETY: `nccl.h` requires the buffer to stay allocated until it is deregistered.
    exported("ncclCommWindowRegister", || unsafe { register(comm, buffer, size, window) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: CommHandle, window: usize) -> ResultCode {
    exported("ncclCommWindowDeregister", || deregister(comm, window))
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(
    comm: CommHandle,
    window: usize,
    pointer: Out<'_, *mut c_void>,
) -> ResultCode {
    exported("ncclWinGetUserPtr", || {
        let pointer = non_null("outUserPtr", pointer)?.write(ptr::null_mut());
        let address = lock(&comm.get()?.registrations).get(&window).map(|buffer| buffer.address);
        *pointer = ptr::with_exposed_provenance_mut(address.ok_or_else(not_registered)?);
        Ok(())
    })
}
