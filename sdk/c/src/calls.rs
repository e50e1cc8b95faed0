//! The collectives, sends and receives, and the creation of their operators.

use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
};

use oxccl::{
    device::StreamRef,
    untyped::{Call, Collective, Span},
};
use oxccl_os::lock;

use crate::{
    backends::Backend,
    comm::Comm,
    group::{self, DeferredCall},
    handle::CommHandle,
    operators::{self, ScaledSum},
    result::{ApiError, Out, Result, ResultCode, exported, non_negative, non_null},
};

type Address = *const c_void;
type Stream = *mut c_void;

/// How many blocks of `count` elements a buffer has, and on which ranks it is used.
#[derive(Clone, Copy)]
enum Blocks {
    None,
    One,
    Each,
    OneAt(c_int),
    EachAt(c_int),
}

/// The arguments that all calls have.
struct CommonArgs {
    function: &'static str,
    count: usize,
    data_type: c_int,
    comm: CommHandle,
    stream: Stream,
}

impl CommonArgs {
    /// Runs a call, or adds it to the open group. `describe` builds the call from the send and
    /// receive buffers, and from whether they are on the GPU.
    ///
    /// # Safety
    /// The buffers and the stream must be valid as `nccl.h` requires.
    #[inline(always)]
    unsafe fn submit(
        self,
        collective: Option<Collective>,
        buffers: [(Address, Blocks); 2],
        describe: impl FnOnce(&Comm, bool, [Span<'static>; 2]) -> Result<Call<'static>>,
    ) -> ResultCode {
        group::exported_in_group(self.function, || {
            let comm = self.comm.get()?;
            let data_type = operators::data_type(self.data_type)?;
            let backends = comm.callable()?;
            let world = &backends.world;
            let is_own = |root: c_int| root as usize == world.rank();

            // Work out each buffer's length on this rank, and whether the call is for the GPU.
            let extent = |name: &str, (address, blocks): (Address, Blocks)| {
                let blocks = match blocks {
                    Blocks::One => 1,
                    Blocks::Each => world.size(),
                    Blocks::OneAt(root) if is_own(root) => 1,
                    Blocks::EachAt(root) if is_own(root) => world.size(),
                    _ => 0,
                };
                match self.count.checked_mul(blocks) {
                    None => {
                        Err(ApiError::argument(format!("a count of {} is too large", self.count)))
                    }
                    Some(1..) if address.is_null() => {
                        Err(ApiError::argument(format!("{name} is NULL")))
                    }
                    Some(len) => Ok((address.expose_provenance() as u64, len)),
                }
            };
            let extents = [extent("sendbuff", buffers[0])?, extent("recvbuff", buffers[1])?];
            let mut addresses = extents.map(|(at, len)| (len > 0).then_some(at));
            let is_on_gpu = backends.classify(&mut addresses, self.stream.addr())?;
            let span = |index: usize| {
                // SAFETY: the caller guarantees that the buffer is valid for this length.
                unsafe {
                    Span::from_raw(addresses[index].unwrap_or(0), extents[index].1, data_type)
                }
            };
            let call = describe(&comm, is_on_gpu, [span(0), span(1)])?;
            // SAFETY: the caller guarantees that the stream belongs to the communicator's GPU.
            let stream = unsafe { StreamRef::from_raw(self.stream.addr()) };
            match backends.backend(is_on_gpu) {
                _ if group::is_open() => {
                    let summary = (collective, data_type, extents[0].1.max(extents[1].1));
                    group::defer_call(
                        comm.clone(),
                        DeferredCall { call, stream, is_on_gpu, summary },
                    );
                }
                Backend::Host(world) => {
                    backends.wait_for(stream)?;
                    // SAFETY: `classify` found host memory, which the caller leaves alone until
                    // this returns.
                    world.run(unsafe { call.on_host() })?;
                }
                Backend::Gpu(backends) => backends.enqueue(stream, call)?,
            }
            Ok(ResultCode::SUCCESS)
        })
    }
}

/// Adds an `ncclRedOp_t` or a root to a call.
macro_rules! with_argument {
    ($call:ident, $comm:ident, $is_on_gpu:ident, op, $value:ident) => {
        $call.reduction(operators::reduction(&$comm.operators, $value, $is_on_gpu)?)
    };
    ($call:ident, $comm:ident, $is_on_gpu:ident, root, $value:ident) => {
        $call.root(non_negative("root", $value)?)
    };
}

/// Each line gives a function, its arguments after the type, its collective, and the blocks of its
/// send and receive buffers.
macro_rules! collectives {
    ($($function:ident($($extra:ident),*) = $collective:ident: $sent:expr => $received:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(
            input: Address,
            output: Address,
            count: usize,
            data_type: c_int,
            $($extra: c_int,)*
            comm: CommHandle,
            stream: Stream,
        ) -> ResultCode {
            use Blocks::*;
            let common = CommonArgs { function: stringify!($function), count, data_type, comm, stream };
            let describe = |_comm: &Comm, _is_on_gpu, [input, output]: [Span<'static>; 2]| {
                let call = Call::collective(Collective::$collective, input, output);
                $(let call = with_argument!(call, _comm, _is_on_gpu, $extra, $extra);)*
                Ok(call)
            };
            let buffers = [(input, $sent), (output, $received)];
            // SAFETY: `nccl.h` requires the caller to pass valid buffers and a valid stream.
            unsafe { common.submit(Some(Collective::$collective), buffers, describe) }
        }
    )*};
}

collectives! {
    ncclAllReduce(op) = ALL_REDUCE: One => One;
    ncclReduce(op, root) = REDUCE: One => OneAt(root);
    ncclReduceScatter(op) = REDUCE_SCATTER: Each => One;
    ncclBroadcast(root) = BROADCAST: OneAt(root) => One;
    ncclAllGather() = ALL_GATHER: One => Each;
    ncclAlltoAll() = ALL_TO_ALL: Each => Each;
    ncclGather(root) = GATHER: One => EachAt(root);
    ncclScatter(root) = SCATTER: EachAt(root) => One;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    data: Address,
    count: usize,
    data_type: c_int,
    root: c_int,
    comm: CommHandle,
    stream: Stream,
) -> ResultCode {
    // SAFETY: `ncclBcast` has the same requirements as an in-place `ncclBroadcast`.
    unsafe { ncclBroadcast(data, data, count, data_type, root, comm, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSend(
    data: Address,
    count: usize,
    data_type: c_int,
    peer: c_int,
    comm: CommHandle,
    stream: Stream,
) -> ResultCode {
    let common = CommonArgs { function: "ncclSend", count, data_type, comm, stream };
    let send = |_: &Comm, _, [data, _]: [Span<'static>; 2]| {
        Ok(Call::send(data, non_negative("peer", peer)?, 0))
    };
    // SAFETY: `nccl.h` requires the caller to pass a valid buffer and a valid stream.
    unsafe { common.submit(None, [(data, Blocks::One), (data, Blocks::None)], send) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRecv(
    data: Address,
    count: usize,
    data_type: c_int,
    peer: c_int,
    comm: CommHandle,
    stream: Stream,
) -> ResultCode {
    let common = CommonArgs { function: "ncclRecv", count, data_type, comm, stream };
    let receive = |_: &Comm, _, [_, data]: [Span<'static>; 2]| {
        Ok(Call::recv(data, non_negative("peer", peer)?, 0))
    };
    // SAFETY: `nccl.h` requires the caller to pass a valid buffer and a valid stream.
    unsafe { common.submit(None, [(data, Blocks::None), (data, Blocks::One)], receive) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Out<'_, c_int>,
    scalar: Option<NonNull<c_void>>,
    type_number: c_int,
    residence: c_int,
    comm: CommHandle,
) -> ResultCode {
    exported("ncclRedOpCreatePreMulSum", || {
        let op = non_null("op", op)?;
        let data_type = operators::data_type(type_number)?;
        let comm = comm.get()?;
        let address = non_null("scalar", scalar)?.as_ptr().expose_provenance();
        // SAFETY: `nccl.h` requires `scalar` to be valid whenever `residence` says that it is read.
        let sum = unsafe { ScaledSum::new(address, data_type, residence, comm.backends()?) }?;
        lock(&comm.operators).insert(*op.write(operators::next_number()), sum);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: c_int, comm: CommHandle) -> ResultCode {
    exported("ncclRedOpDestroy", || {
        lock(&comm.get()?.operators).remove(&op).map(drop).ok_or_else(|| operators::unknown(op))
    })
}
