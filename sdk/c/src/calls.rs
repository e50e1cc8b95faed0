//! The collectives, sends and receives, and the creation of their operators.

use std::{
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
};

use oxccl::{
    Communicator,
    device::StreamRef,
    untyped::{Call, Collective, Span},
};
use oxccl_os::lock;

use crate::{
    backends::Backend,
    call_config::{self, RawCallConfig},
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
    /// Null except in a function with `Config` in its name.
    config: *const RawCallConfig,
}

impl CommonArgs {
    /// Runs a call, or adds it to the open group. `describe` builds the call from the send and
    /// receive buffers, and from whether they are on the GPU.
    ///
    /// # Safety
    /// The buffers, the stream and the config must be valid as `nccl.h` requires.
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
            if cfg!(rccl) && collective.is_some_and(Collective::reduces) {
                operators::check_rccl_reduces(data_type)?;
            }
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
            if let Some(collective) = collective.filter(|_| !self.config.is_null()) {
                // SAFETY: the caller guarantees the config and the stream.
                unsafe { call_config::apply(self.config, collective, backends, self.stream) }?;
            }
            if collective.is_some() && self.count == 0 {
                return skip_empty(buffers.map(|buffer| buffer.1), world.size());
            }

            // SAFETY: the caller guarantees that the stream belongs to the communicator's GPU.
            let stream = unsafe { StreamRef::from_raw(self.stream.addr()) };
            if group::is_open() {
                let summary = (collective, data_type, extents[0].1.max(extents[1].1));
                group::defer_call(comm.clone(), DeferredCall { call, stream, is_on_gpu, summary });
                return Ok(ResultCode::SUCCESS);
            }
            let backend = backends.backend(is_on_gpu)?;
            let ranks: &Communicator = match &backend {
                Backend::World(world) => world,
                Backend::HostPeer(peer) => peer,
                Backend::Gpu(on_gpu) => {
                    on_gpu.enqueue(stream, call)?;
                    return Ok(ResultCode::SUCCESS);
                }
            };
            backends.wait_for(stream)?;
            // SAFETY: `classify` found host memory, which the caller leaves alone until this
            // returns.
            ranks.run(unsafe { call.on_host() })?;
            Ok(ResultCode::SUCCESS)
        })
    }
}

/// NCCL discards a collective of no elements, so some programs make it on only some of the ranks.
#[cold]
fn skip_empty(blocks: [Blocks; 2], size: usize) -> Result<ResultCode> {
    for blocks in blocks {
        if let Blocks::OneAt(root) | Blocks::EachAt(root) = blocks
            && root as usize >= size
        {
            return Err(ApiError::argument(format!("root is {root}, and must be below {size}")));
        }
    }
    Ok(ResultCode::SUCCESS)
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

/// Defines one collective function. `$config` names its last parameter, if it has that.
macro_rules! collective {
    (
        $function:ident($($extra:ident),*) $($config:ident)?
        = $collective:ident: $sent:expr => $received:expr
    ) => {
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $function(
            input: Address,
            output: Address,
            count: usize,
            data_type: c_int,
            $($extra: c_int,)*
            comm: CommHandle,
            stream: Stream,
            $($config: *const RawCallConfig,)?
        ) -> ResultCode {
            use Blocks::*;
            let function = stringify!($function);
            let config = [$($config,)? ptr::null()][0];
            let common = CommonArgs { function, count, data_type, comm, stream, config };
            let describe = |_comm: &Comm, _is_on_gpu, [input, output]: [Span<'static>; 2]| {
                let call = Call::collective(Collective::$collective, input, output);
                $(let call = with_argument!(call, _comm, _is_on_gpu, $extra, $extra);)*
                Ok(call)
            };
            let buffers = [(input, $sent), (output, $received)];
            // SAFETY: `nccl.h` requires the caller to pass valid buffers, a valid stream and a null
            // or initialised config.
            unsafe { common.submit(Some(Collective::$collective), buffers, describe) }
        }
    };
}

/// Each line gives a function, its form with a config, their arguments after the type, their
/// collective, and the blocks of their send and receive buffers.
macro_rules! collectives {
    ($(
        $plain:ident, $configured:ident($($extra:ident),*)
        = $collective:ident: $sent:expr => $received:expr;
    )*) => {$(
        collective!($plain($($extra),*) = $collective: $sent => $received);
        collective!($configured($($extra),*) config = $collective: $sent => $received);
    )*};
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig(op) = ALL_REDUCE: One => One;
    ncclReduce, ncclReduceConfig(op, root) = REDUCE: One => OneAt(root);
    ncclReduceScatter, ncclReduceScatterConfig(op) = REDUCE_SCATTER: Each => One;
    ncclBroadcast, ncclBroadcastConfig(root) = BROADCAST: OneAt(root) => One;
    ncclAllGather, ncclAllGatherConfig() = ALL_GATHER: One => Each;
    ncclAlltoAll, ncclAlltoAllConfig() = ALL_TO_ALL: Each => Each;
    ncclGather, ncclGatherConfig(root) = GATHER: One => EachAt(root);
    ncclScatter, ncclScatterConfig(root) = SCATTER: EachAt(root) => One;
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
pub(crate) unsafe extern "C" fn ncclSend(
    data: Address,
    count: usize,
    data_type: c_int,
    peer: c_int,
    comm: CommHandle,
    stream: Stream,
) -> ResultCode {
    let common =
        CommonArgs { function: "ncclSend", count, data_type, comm, stream, config: ptr::null() };
    let send = |_: &Comm, _, [data, _]: [Span<'static>; 2]| {
        Ok(Call::send(data, non_negative("peer", peer)?, 0))
    };
    // SAFETY: `nccl.h` requires the caller to pass a valid buffer and a valid stream.
    unsafe { common.submit(None, [(data, Blocks::One), (data, Blocks::None)], send) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclRecv(
    data: Address,
    count: usize,
    data_type: c_int,
    peer: c_int,
    comm: CommHandle,
    stream: Stream,
) -> ResultCode {
    let common =
        CommonArgs { function: "ncclRecv", count, data_type, comm, stream, config: ptr::null() };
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
