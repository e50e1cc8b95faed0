//! Listening, connecting and accepting, which NCCL repeats until it gets a connection.

use std::{ffi::c_int, mem};

use oxccl_abi::{ConnectionBox, ListenerBox};
use oxccl_nccl_abi::{HANDLE_BYTES, Opaque, Out};

use super::{Channel, Network, checked, give};
use crate::{Error, Result};

const ADDRESS_LIMIT: usize = HANDLE_BYTES - size_of::<usize>() - 1;

/// What goes from the listener to the side that connects. NCCL does not align it.
#[repr(C, packed)]
struct Handle {
    /// Between the calls of one `connect`, the connection that is not ready yet. Otherwise null.
    attempt: *mut ConnectionBox,
    length: u8,
    address: [u8; ADDRESS_LIMIT],
}

pub(super) struct Waiting {
    /// A connection that has come, and is not ready yet.
    candidate: Option<ConnectionBox>,
    listener: ListenerBox,
}

pub(super) unsafe fn listen(device: c_int, handle: *mut u8, out: Out) -> Result<()> {
    let network = Network::get()?;
    let listener = checked(network.net.listen(network.index(device)?))?;
    let (given, mut address) = (checked(listener.address())?, [0; ADDRESS_LIMIT]);
    let length = given.len();
    let too_long = || format!("an address of {length} bytes exceeds the {ADDRESS_LIMIT} that fit");
    address.get_mut(..length).ok_or_else(|| Error::new(too_long()))?.copy_from_slice(&given);
    let filled = Handle { attempt: std::ptr::null_mut(), length: length as u8, address };
    // SAFETY: NCCL's contract.
    unsafe {
        handle.cast::<Handle>().write(filled);
        out.write(give(Some(Box::new(Waiting { candidate: None, listener }))));
    }
    Ok(())
}

pub(super) unsafe fn connect(device: c_int, handle: *mut u8, out: Out) -> Result<()> {
    // SAFETY: NCCL's contract, by which each call gets the handle as the last one left it.
    let handle = unsafe { &mut *handle.cast::<Handle>() };
    let (network, attempt) = (Network::get()?, handle.attempt);
    handle.attempt = std::ptr::null_mut();
    let mut connection = if attempt.is_null() {
        let address = handle.address.get(..handle.length.into());
        let address = address.ok_or_else(|| Error::new("the handle is not this network's"))?;
        Box::new(checked(network.net.connect(network.index(device)?, address.into()))?)
    } else {
        // SAFETY: the last call put it there.
        unsafe { Box::from_raw(attempt) }
    };
    let channel = if checked(connection.ready())? {
        Some(Channel::new(*connection, network, true))
    } else {
        handle.attempt = Box::into_raw(connection);
        None
    };
    // SAFETY: NCCL's contract.
    unsafe { out.write(give(channel)) };
    Ok(())
}

pub(super) unsafe fn accept(waiting: Opaque, out: Out) -> Result<()> {
    // SAFETY: NCCL's contract.
    let waiting = unsafe { &mut *waiting.cast::<Waiting>() };
    let mut channel = None;
    let candidate = match mem::take(&mut waiting.candidate) {
        None => checked(waiting.listener.accept())?.into_option(),
        some => some,
    };
    if let Some(mut connection) = candidate {
        match checked(connection.ready())? {
            true => channel = Some(Channel::new(connection, Network::get()?, false)),
            false => waiting.candidate = Some(connection),
        }
    }
    // SAFETY: NCCL's contract.
    unsafe { out.write(give(channel)) };
    Ok(())
}
