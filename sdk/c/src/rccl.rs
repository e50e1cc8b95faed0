//! The calls that RCCL has and NCCL does not, which only `librccl.so.1` exports.

use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
    slice,
};

use crate::{
    calls::{ncclAlltoAll, ncclRecv, ncclSend},
    group,
    handle::CommHandle,
    operators,
    result::{ApiError, Result, ResultCode, non_null},
};

type Address = *const c_void;
type Stream = *mut c_void;
type Sizes = Option<NonNull<usize>>;

profiling_aliases!(ncclAllToAll ncclAlltoAllv ncclAllToAllv);

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclAllToAll(
    input: Address,
    output: Address,
    count: usize,
    data_type: c_int,
    comm: CommHandle,
    stream: Stream,
) -> ResultCode {
    // SAFETY: the two functions have the same requirements.
    unsafe { ncclAlltoAll(input, output, count, data_type, comm, stream) }
}

/// The address and the count of each rank's block of a buffer. `side` is `send` or `recv`.
///
/// # Safety
/// `counts` and `offsets` must each be null or hold `size` numbers.
unsafe fn blocks(
    side: &str,
    (buffer, counts, offsets): (Address, Sizes, Sizes),
    size: usize,
    element_size: usize,
) -> Result<Vec<(Address, usize)>> {
    // SAFETY: the caller guarantees the length.
    let read = |sizes: NonNull<usize>| unsafe { slice::from_raw_parts(sizes.as_ptr(), size) };
    let counts = read(non_null(&format!("{side}counts"), counts)?);
    let offsets = read(non_null(&format!("{}displs", &side[..1]), offsets)?);
    let block = |(&count, &offset): (&usize, &usize)| {
        // A null buffer stays null, and the send or receive rejects it if it has elements.
        if count == 0 || buffer.is_null() {
            return Ok((buffer, count));
        }
        let bytes = offset.checked_mul(element_size);
        let address = bytes.and_then(|bytes| buffer.addr().checked_add(bytes));
        let too_large = || ApiError::argument(format!("a displacement of {offset} is too large"));
        Ok((buffer.with_addr(address.ok_or_else(too_large)?), count))
    };
    counts.iter().zip(offsets).map(block).collect()
}

/// Defines one of the two spellings of the uneven all-to-all. Its blocks may lie anywhere in the
/// buffers, so it is a group of sends and receives.
macro_rules! all_to_all_v {
    ($function:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(
            input: Address,
            input_counts: Sizes,
            input_offsets: Sizes,
            output: Address,
            output_counts: Sizes,
            output_offsets: Sizes,
            data_type: c_int,
            comm: CommHandle,
            stream: Stream,
        ) -> ResultCode {
            let input = (input, input_counts, input_offsets);
            let output = (output, output_counts, output_offsets);
            group::exported_as_group(stringify!($function), || {
                // SAFETY: `rccl.h` requires valid buffers, lists and a valid stream.
                unsafe { exchange(input, output, data_type, comm, stream) }
            })
        }
    };
}

all_to_all_v!(ncclAlltoAllv);
all_to_all_v!(ncclAllToAllv);

/// Adds a send to and a receive from every rank to the open group, which reports their errors.
///
/// # Safety
/// As `rccl.h` requires for `ncclAlltoAllv`.
unsafe fn exchange(
    input: (Address, Sizes, Sizes),
    output: (Address, Sizes, Sizes),
    data_type: c_int,
    comm: CommHandle,
    stream: Stream,
) -> Result<()> {
    let size = comm.get()?.callable()?.world.size();
    let element_size = operators::data_type(data_type)?.size().unwrap_or(0);
    // SAFETY: the caller guarantees the lists, the buffers and the stream.
    unsafe {
        let sent = blocks("send", input, size, element_size)?;
        let received = blocks("recv", output, size, element_size)?;
        for (peer, (sent, received)) in (0..).zip(sent.into_iter().zip(received)) {
            ncclSend(sent.0, sent.1, data_type, peer, comm, stream);
            ncclRecv(received.0, received.1, data_type, peer, comm, stream);
        }
    }
    Ok(())
}
