"""The process group: the methods that PyTorch calls, under each supported version's names."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import KINDS, Call
from . import NAME, placeholder, sparse
from .calls import Calls
from .device import OPEN_GPUS, check_gpus
from .dynamo import skip_dynamo
from .elements import PLAIN_REDUCTIONS
from .rendezvous import rendezvous, time_limit
from .runner import Runner
from .work import FINISHED, Work, seconds

SingleTensor: TypeAlias = Tensor | Sequence[Tensor]
"""A tensor, usually wrapped in a list."""
TensorList: TypeAlias = Sequence[Tensor] | Sequence[Sequence[Tensor]]
"""A tensor for each rank, usually in a list that is wrapped in another list."""

_ALL_REDUCE = KINDS["all_reduce"]
_AllreduceOptions = dist.AllreduceOptions


def _may_end_a_batch(method: Callable[..., Work]) -> Callable[..., Work]:
    """A coalescing manager calls these methods on exit, and leaves its batch open if one raises."""

    @functools.wraps(method)
    def guarded(group: "Group", *arguments: Any, **options: Any) -> Work:
        try:
            return method(group, *arguments, **options)
        except BaseException:
            group._runner.end_batch()
            raise

    return guarded


@skip_dynamo
class Group(dist.ProcessGroup):  # type: ignore[misc]
    """A process group. Each group is a separate oxccl job.

    `opts` is a call's options object, or its root or operator, as in `group.broadcast(tensor, 0)`.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, device_types: list[str]
    ) -> None:
        # If given a store too, the base constructor makes a class whose methods C++ cannot reach.
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        limit = time_limit(timeout)
        self._comm = rendezvous(store, rank, size, limit)
        self._runner = Runner(self._comm, limit)
        self._staged = self._runner.writers.staged
        self._placeholder = placeholder.register(self, device_types)

    def allreduce(self, tensors: SingleTensor, opts: Any = None) -> Work:
        if type(opts) is _AllreduceOptions and not opts.asyncOp and len(tensors) == 1:
            # Fast path: a blocking call takes a few microseconds, and the general path doubles
            # that.
            tensor = tensors[0]
            plain = PLAIN_REDUCTIONS.get((tensor.dtype, hash(opts.reduceOp)))
            if (
                plain
                and type(tensor) is Tensor
                and tensor.is_cpu
                and tensor.layout is torch.strided
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and not self._staged
            ):
                if OPEN_GPUS:
                    check_gpus()
                at, count = tensor.data_ptr(), tensor.numel()
                self._comm.run(Call(_ALL_REDUCE, plain[0], at, count, at, count, plain[1]))
                return FINISHED
        tensor = _one(tensors)
        if tensor.is_sparse:
            return sparse.all_reduce(self._runner, self._comm.size, tensor, _op(opts))
        calls = self._calls(tensor)
        calls.all_reduce(tensor, _op(opts))
        work = self._run(calls, opts)
        # DDP's `join` counts ranks with such a call, and only its C++ holds the work until the
        # backward pass, so keep the work alive.
        if work is not FINISHED and tensor.numel() == 1 and tensor._base is None:
            self._runner.recent.append(work)
        return work

    @_may_end_a_batch
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        calls = self._calls(tensors)
        for tensor in tensors:
            calls.all_reduce(tensor, _op(opts))
        return self._run(calls, opts)

    def reduce(self, tensors: SingleTensor, opts: Any = None, op: Any = None) -> Work:
        calls = self._calls(tensors)
        root = _root(opts)
        calls.reduce(_one(tensors), root, _op(op if opts == root else opts))
        return self._run(calls, opts)

    def broadcast(self, tensors: SingleTensor, opts: Any = None) -> Work:
        calls = self._calls(tensors)
        calls.broadcast(_one(tensors), _root(opts))
        return self._run(calls, opts)

    def allgather(self, outputs: TensorList, inputs: SingleTensor, opts: Any = None) -> Work:
        calls = self._calls(inputs)
        calls.all_gather(_many(outputs), _one(inputs))
        return self._run(calls, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, which gets that rank's inputs."""
        calls = self._calls(inputs)
        for of_rank in outputs:
            _check_pairs(of_rank, inputs)
        for index, input in enumerate(inputs):
            calls.all_gather([of_rank[index] for of_rank in outputs], input)
        return self._run(calls, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_may_end_a_batch
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        calls = self._calls(inputs)
        _check_pairs(outputs, inputs)
        for output, input in zip(outputs, inputs, strict=True):
            calls.all_gather(output, input)
        return self._run(calls, opts)

    def reduce_scatter(self, outputs: SingleTensor, inputs: TensorList, opts: Any = None) -> Work:
        calls = self._calls(outputs)
        calls.reduce_scatter(_one(outputs), _many(inputs), _op(opts))
        return self._run(calls, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_may_end_a_batch
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        calls = self._calls(inputs)
        _check_pairs(outputs, inputs)
        for output, input in zip(outputs, inputs, strict=True):
            calls.reduce_scatter(output, input, _op(opts))
        return self._run(calls, opts)

    def gather(self, outputs: TensorList, inputs: SingleTensor, opts: Any = None) -> Work:
        calls = self._calls(inputs)
        calls.gather(_many(outputs), _one(inputs), _root(opts))
        return self._run(calls, opts)

    def scatter(self, outputs: SingleTensor, inputs: TensorList, opts: Any = None) -> Work:
        calls = self._calls(outputs)
        calls.scatter(_one(outputs), _many(inputs), _root(opts))
        return self._run(calls, opts)

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        calls = self._calls(inputs)
        calls.all_to_all(outputs, inputs)
        return self._run(calls, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        calls = self._calls(input)
        calls.all_to_all_single(output, input, output_rows, input_rows)
        return self._run(calls, opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        timeout, is_async = getattr(opts, "timeout", opts), _is_async(opts)
        if is_async or not seconds(timeout):
            return self._runner.barrier(is_async)
        self._runner.barrier(is_async=True).wait(timeout)
        return FINISHED

    def send(self, tensors: SingleTensor, peer: int, tag: int) -> Work:
        return self._runner.send(_one(tensors), peer, tag)

    def recv(self, tensors: SingleTensor, peer: int, tag: int) -> Work:
        return self._runner.recv(_one(tensors), peer, tag)

    def recv_anysource(self, tensors: SingleTensor, tag: int) -> Work:
        return self._runner.recv(_one(tensors), None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._runner.begin_batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._runner.end_batch()

    def shutdown(self) -> None:
        self._runner.close()

    def abort(self) -> None:
        self._runner.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        raise NotImplementedError("an oxccl group keeps the timeout that it was made with")

    # PyTorch keeps the following state in a C++ backend, which a Python group cannot have.

    def _get_backend(self, device: torch.device) -> placeholder.Capabilities:
        return placeholder.Capabilities()

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _calls(self, tensors: SingleTensor) -> Calls:
        if isinstance(tensors, Tensor):
            return self._runner.calls(tensors)
        if not tensors:
            raise InvalidArgumentError("the list of tensors is empty")
        return self._runner.calls(tensors[0])

    def _run(self, calls: Calls, opts: Any) -> Work:
        return self._runner.run(calls, _is_async(opts))


def _one(tensors: SingleTensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise InvalidArgumentError(f"a rank takes part with one tensor, not {len(tensors)}")
    return tensors[0]


def _many(tensors: Any) -> Sequence[Tensor]:
    is_nested = len(tensors) == 1 and not isinstance(tensors[0], Tensor)
    return list(tensors[0] if is_nested else tensors)


def _check_pairs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    if len(outputs) != len(inputs):
        raise InvalidArgumentError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")


def _is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", True))


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> int:
    return 0 if opts is None else int(getattr(opts, "rootRank", opts))
