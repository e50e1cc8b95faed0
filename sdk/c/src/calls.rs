//! The collectives, sends and receives, and the creation of their operators.

use std::{
    ffi::{c_int, c_void},
    hint::black_box,
    ptr::{self, NonNull},
    sync::Arc,
};

use oxccl::{
    Communicator,
    device::StreamRef,
    untyped::{Call, Collective, DataType, Span},
};
use oxccl_os::lock;

use crate::{
    backends::{Backend, Backends},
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
    OneAtRoot,
    EachAtRoot,
}

/// A buffer's address, unless it has no elements, and its length.
type Extent = (Option<u64>, usize);

/// Builds a call from its send and receive buffers and its root.
trait Describe: Fn([Span<'static>; 2], usize) -> Result<Call<'static>> {}

impl<F: Fn([Span<'static>; 2], usize) -> Result<Call<'static>>> Describe for F {}

/// A call's arguments. `op` and `root` are 0 in a function that lacks them.
#[derive(Clone, Copy)]
struct CallArgs {
    function: &'static str,
    /// `None` for a send or a receive.
    collective: Option<Collective>,
    buffers: [(Address, Blocks); 2],
    count: usize,
    data_type: c_int,
    op: c_int,
    root: c_int,
    comm: CommHandle,
    stream: Stream,
    /// Null except in a function with `Config` in its name.
    config: *const RawCallConfig,
}

impl CallArgs {
    #[inline(always)]
    fn new(
        function: &'static str,
        buffers: [(Address, Blocks); 2],
        (count, data_type): (usize, c_int),
        (comm, stream): (CommHandle, Stream),
    ) -> Self {
        let (collective, config) = (None, ptr::null());
        Self {
            function,
            collective,
            buffers,
            count,
            data_type,
            op: 0,
            root: 0,
            comm,
            stream,
            config,
        }
    }

    /// Runs a call, or adds it to the open group.
    ///
    /// The commonest call is inlined into each exported function, where most checks fold away. That
    /// works only while nothing takes the address of the arguments or of the [`Call`], so every
    /// other case gets copies, in [`Self::submit_any`].
    ///
    /// # Safety
    /// The buffers, the stream and the config must be valid as `nccl.h` requires.
    #[inline(always)]
    unsafe fn submit(self, describe: impl Describe + Copy) -> ResultCode {
        group::exported_in_group(self.function, move || {
            let comm = self.comm.get()?;
            let data_type = operators::data_type(self.data_type)?;
            if cfg!(rccl) && self.collective.is_some_and(Collective::reduces) {
                operators::check_rccl_reduces(data_type)?;
            }
            let backends = comm.callable()?;
            let is_plain = backends.is_host_only()
                && self.config.is_null()
                && self.count > 0
                && !group::is_open();
            let Some(op) = operators::built_in(self.op).filter(|_| is_plain) else {
                // SAFETY: the caller's guarantee is the same.
                return unsafe {
                    black_box(self).submit_any(&comm, backends, data_type, &{ describe })
                };
            };
            let extents = self.extents(&backends.world)?;
            // SAFETY: with no GPU, the buffers are host memory. The caller guarantees their
            // lengths, and leaves them alone until this returns.
            unsafe {
                let call = describe(spans(extents, data_type), non_negative("root", self.root)?)?;
                backends.world.run(call.reduction(op).on_host())?;
            }
            Ok(ResultCode::SUCCESS)
        })
    }

    /// # Safety
    /// As for [`Self::submit`].
    #[inline(never)]
    unsafe fn submit_any(
        &self,
        comm: &Arc<Comm>,
        backends: &Backends,
        data_type: DataType,
        describe: &dyn Describe,
    ) -> Result<ResultCode> {
        // Work out each buffer's length on this rank, and whether the call is for the GPU.
        let [(input, input_len), (output, output_len)] = self.extents(&backends.world)?;
        let mut addresses = [input, output];
        let is_on_gpu = backends.classify(&mut addresses, self.stream.addr())?;
        let reduction = operators::reduction(&comm.operators, self.op, is_on_gpu)?;
        let extents = [(addresses[0], input_len), (addresses[1], output_len)];
        // SAFETY: the caller guarantees that the buffers are valid for these lengths.
        let buffers = unsafe { spans(extents, data_type) };
        let call = describe(buffers, non_negative("root", self.root)?)?.reduction(reduction);
        if let Some(collective) = self.collective.filter(|_| !self.config.is_null()) {
            // SAFETY: the caller guarantees the config and the stream.
            unsafe { call_config::apply(self.config, collective, backends, self.stream) }?;
        }
        if self.collective.is_some() && self.count == 0 {
            return skip_empty(self.root, backends.world.size());
        }

        // SAFETY: the caller guarantees that the stream belongs to the communicator's GPU.
        let stream = unsafe { StreamRef::from_raw(self.stream.addr()) };
        if group::is_open() {
            let summary = (self.collective, data_type, input_len.max(output_len));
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
        // SAFETY: `classify` found host memory, which the caller leaves alone until this returns.
        ranks.run(unsafe { call.on_host() })?;
        Ok(ResultCode::SUCCESS)
    }

    /// The send and receive buffers, as this rank of `world` uses them.
    #[inline(always)]
    fn extents(self, world: &Communicator) -> Result<[Extent; 2]> {
        let [input, output] = self.buffers;
        Ok([self.extent("sendbuff", input, world)?, self.extent("recvbuff", output, world)?])
    }

    #[inline(always)]
    fn extent(
        self,
        name: &'static str,
        (address, blocks): (Address, Blocks),
        world: &Communicator,
    ) -> Result<Extent> {
        let is_root = self.root as usize == world.rank();
        let blocks = match blocks {
            Blocks::One => 1,
            Blocks::Each => world.size(),
            Blocks::OneAtRoot if is_root => 1,
            Blocks::EachAtRoot if is_root => world.size(),
            _ => 0,
        };
        let len = self.count.checked_mul(blocks).ok_or_else(|| too_large(self.count))?;
        if len == 0 {
            return Ok((None, 0));
        }
        let address = non_null(name, NonNull::new(address.cast_mut()))?;
        Ok((Some(address.as_ptr().expose_provenance() as u64), len))
    }
}

/// # Safety
/// As for [`Span::from_raw`].
#[inline(always)]
unsafe fn spans([input, output]: [Extent; 2], data_type: DataType) -> [Span<'static>; 2] {
    // SAFETY: the caller guarantees both buffers.
    unsafe {
        [
            Span::from_raw(input.0.unwrap_or(0), input.1, data_type),
            Span::from_raw(output.0.unwrap_or(0), output.1, data_type),
        ]
    }
}

#[cold]
fn too_large(count: usize) -> ApiError {
    ApiError::argument(format!("a count of {count} is too large"))
}

/// NCCL discards a collective of no elements, so some programs make it on only some of the ranks.
#[cold]
fn skip_empty(root: c_int, size: usize) -> Result<ResultCode> {
    if root as usize >= size {
        return Err(ApiError::argument(format!("root is {root}, and must be below {size}")));
    }
    Ok(ResultCode::SUCCESS)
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
            let buffers = [(input, $sent), (output, $received)];
            let args = CallArgs {
                collective: Some(Collective::$collective),
                $($extra,)*
                $($config,)?
                ..CallArgs::new(stringify!($function), buffers, (count, data_type), (comm, stream))
            };
            // SAFETY: `nccl.h` requires the caller to pass valid buffers, a valid stream and a null
            // or initialised config.
            unsafe {
                args.submit(#[inline(always)] |[input, output]: [Span<'static>; 2], root| {
                    Ok(Call::collective(Collective::$collective, input, output).root(root))
                })
            }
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
    ncclReduce, ncclReduceConfig(op, root) = REDUCE: One => OneAtRoot;
    ncclReduceScatter, ncclReduceScatterConfig(op) = REDUCE_SCATTER: Each => One;
    ncclBroadcast, ncclBroadcastConfig(root) = BROADCAST: OneAtRoot => One;
    ncclAllGather, ncclAllGatherConfig() = ALL_GATHER: One => Each;
    ncclAlltoAll, ncclAlltoAllConfig() = ALL_TO_ALL: Each => Each;
    ncclGather, ncclGatherConfig(root) = GATHER: One => EachAtRoot;
    ncclScatter, ncclScatterConfig(root) = SCATTER: EachAtRoot => One;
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
    let buffers = [(data, Blocks::One), (data, Blocks::None)];
    let args = CallArgs::new("ncclSend", buffers, (count, data_type), (comm, stream));
    let send = move |[data, _]: [Span<'static>; 2], _| {
        Ok(Call::send(data, non_negative("peer", peer)?, 0))
    };
    // SAFETY: `nccl.h` requires the caller to pass a valid buffer and a valid stream.
    unsafe { args.submit(send) }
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
    let buffers = [(data, Blocks::None), (data, Blocks::One)];
    let args = CallArgs::new("ncclRecv", buffers, (count, data_type), (comm, stream));
    let receive = move |[_, data]: [Span<'static>; 2], _| {
        Ok(Call::recv(data, non_negative("peer", peer)?, 0))
    };
    // SAFETY: `nccl.h` requires the caller to pass a valid buffer and a valid stream.
    unsafe { args.submit(receive) }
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
