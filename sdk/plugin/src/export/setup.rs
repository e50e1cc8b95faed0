//! Listening, connecting and accepting. NCCL repeats the last two until it gets a connection.

use std::{ffi::c_int, mem};

use oxccl_abi::{ConnectionBox, ListenerBox};
use oxccl_nccl_abi::{HANDLE_BYTES, Opaque, Out};

use super::{ExportedNet, NcclConnection, checked, into_opaque};
use crate::{Error, Result};

const ADDRESS_LIMIT: usize = HANDLE_BYTES - size_of::<usize>() - 1;

/// The handle that NCCL passes from the listener to the connecting side. NCCL does not align it.
#[repr(C, packed)]
struct NcclHandle {
    /// The connection that is not ready yet, between repeated calls of `connect`. Otherwise null.
    attempt: *mut ConnectionBox,
    length: u8,
    address: [u8; ADDRESS_LIMIT],
}

pub(super) struct NcclListener {
    /// An accepted connection that is not ready yet.
    candidate: Option<ConnectionBox>,
    listener: ListenerBox,
}

pub(super) unsafe fn listen(device: c_int, handle: *mut u8, out: Out) -> Result<()> {
    let network = ExportedNet::get()?;
    let listener = checked(network.net.listen(network.index(device)?))?;
    let given = checked(listener.address())?;
    let mut address = [0; ADDRESS_LIMIT];
    let length = given.len();
    let too_long = || format!("an address of {length} bytes exceeds the {ADDRESS_LIMIT} that fit");
    address.get_mut(..length).ok_or_else(|| Error::new(too_long()))?.copy_from_slice(&given);
    let filled = NcclHandle { attempt: std::ptr::null_mut(), length: length as u8, address };
    // SAFETY: NCCL's plugin contract guarantees `HANDLE_BYTES` writable bytes, and a writable
    // `out`.
    unsafe {
        handle.cast::<NcclHandle>().write(filled);
        out.write(into_opaque(Some(Box::new(NcclListener { candidate: None, listener }))));
    }
    Ok(())
}

pub(super) unsafe fn connect(device: c_int, handle: *mut u8, out: Out) -> Result<()> {
    // SAFETY: NCCL's plugin contract guarantees that each call gets the handle as the last call
    // left it.
    let handle = unsafe { &mut *handle.cast::<NcclHandle>() };
    let network = ExportedNet::get()?;
    let attempt = handle.attempt;
    handle.attempt = std::ptr::null_mut();
    let mut connection = if attempt.is_null() {
        let address = handle.address.get(..handle.length.into());
        let address = address.ok_or_else(|| Error::new("the handle is not this network's"))?;
        Box::new(checked(network.net.connect(network.index(device)?, address.into()))?)
    } else {
        // SAFETY: the previous call stored this pointer with `Box::into_raw`, and it was just
        // cleared.
        unsafe { Box::from_raw(attempt) }
    };
    let comm = if checked(connection.ready())? {
        Some(NcclConnection::new(*connection, network, true))
    } else {
        handle.attempt = Box::into_raw(connection);
        None
    };
    // SAFETY: NCCL's plugin contract guarantees that `out` is writable.
    unsafe { out.write(into_opaque(comm)) };
    Ok(())
}

pub(super) unsafe fn accept(waiting: Opaque, out: Out) -> Result<()> {
    // SAFETY: NCCL's plugin contract guarantees that `waiting` is an open listener from `listen`.
    let waiting = unsafe { &mut *waiting.cast::<NcclListener>() };
    let mut comm = None;
    let candidate = match mem::take(&mut waiting.candidate) {
        None => checked(waiting.listener.accept())?.into_option(),
        some => some,
    };
    if let Some(mut connection) = candidate {
        match checked(connection.ready())? {
            true => comm = Some(NcclConnection::new(connection, ExportedNet::get()?, false)),
            false => waiting.candidate = Some(connection),
        }
    }
    // SAFETY: NCCL's plugin contract guarantees that `out` is writable.
    unsafe { out.write(into_opaque(comm)) };
    Ok(())
}
