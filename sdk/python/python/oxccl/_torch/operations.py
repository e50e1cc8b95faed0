"""The calls that PyTorch makes on a backend, under each supported release's names."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError
from . import sparse
from .calls import Calls
from .dynamo import skip_dynamo
from .runner import Runner
from .work import FINISHED, Work, seconds

SingleTensor: TypeAlias = Tensor | Sequence[Tensor]
"""A tensor, usually wrapped in a list."""
TensorList: TypeAlias = Sequence[Tensor] | Sequence[Sequence[Tensor]]
"""A tensor for each rank, usually in a list that is wrapped in another list."""


class _Started(threading.local):
    works: list[Work] | None = None


STARTED = _Started()
"""While a `Group` has put a list here, this thread's calls add their works to the list."""


def _may_end_a_batch(method: Callable[..., Work]) -> Callable[..., Work]:
    """A coalescing manager calls these methods on exit, and leaves its batch open if one raises."""

    @functools.wraps(method)
    def guarded(operations: "Operations", *arguments: Any, **options: Any) -> Work:
        try:
            return method(operations, *arguments, **options)
        except BaseException:
            operations._runner.end_batch()
            raise

    return guarded


@skip_dynamo
class Operations:
    """The methods that a `Backend` and a `ProcessGroup` have in common.

    `opts` is a call's options object, or its root or operator, as in `group.broadcast(tensor, 0)`.
    """

    current_runner: Runner | None

    supports_coalescing = False
    """Otherwise `batch_isend_irecv` returns one work, where programs for Gloo expect one each."""

    @property
    def _runner(self) -> Runner:
        if self.current_runner is None:
            raise InvalidArgumentError("this group has no peers until `reconfigure` has succeeded")
        return self.current_runner

    def allreduce(self, tensors: SingleTensor, opts: Any = None) -> Work:
        runner = self._runner
        if runner.try_plain_all_reduce(tensors, opts, sys.maxsize):
            return _started(FINISHED)
        tensor = _one(tensors)
        if tensor.is_sparse:
            return _started(sparse.all_reduce(runner, tensor, _op(opts)))
        calls = self._calls("all_reduce", tensor)
        calls.all_reduce(tensor, _op(opts))
        work = self._run(calls, opts)
        # DDP's `join` counts ranks with such a call, and only its C++ holds the work until the
        # backward pass, so keep the work alive.
        if work is not FINISHED and tensor.numel() == 1 and tensor._base is None:
            runner.recent.append(work)
        return work

    allreduce_sparse = allreduce

    @_may_end_a_batch
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        calls = self._calls("all_reduce", tensors)
        for tensor in tensors:
            calls.all_reduce(tensor, _op(opts))
        return self._run(calls, opts)

    def reduce(self, tensors: SingleTensor, opts: Any = None, op: Any = None) -> Work:
        calls = self._calls("reduce", tensors)
        root = _root(opts)
        calls.reduce(_one(tensors), root, _op(op if opts == root else opts))
        return self._run(calls, opts)

    def broadcast(self, tensors: SingleTensor, opts: Any = None) -> Work:
        calls = self._calls("broadcast", tensors)
        calls.broadcast(_one(tensors), _root(opts))
        return self._run(calls, opts)

    def allgather(self, outputs: TensorList, inputs: SingleTensor, opts: Any = None) -> Work:
        calls = self._calls("all_gather", inputs)
        calls.all_gather(_many(outputs), _one(inputs))
        return self._run(calls, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, which gets that rank's inputs."""
        calls = self._calls("all_gather", inputs)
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
        calls = self._calls("all_gather", inputs)
        _check_pairs(outputs, inputs)
        for output, input in zip(outputs, inputs, strict=True):
            calls.all_gather(output, input)
        return self._run(calls, opts)

    def reduce_scatter(self, outputs: SingleTensor, inputs: TensorList, opts: Any = None) -> Work:
        calls = self._calls("reduce_scatter", outputs)
        calls.reduce_scatter(_one(outputs), _many(inputs), _op(opts))
        return self._run(calls, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_may_end_a_batch
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        calls = self._calls("reduce_scatter", inputs)
        _check_pairs(outputs, inputs)
        for output, input in zip(outputs, inputs, strict=True):
            calls.reduce_scatter(output, input, _op(opts))
        return self._run(calls, opts)

    def gather(self, outputs: TensorList, inputs: SingleTensor, opts: Any = None) -> Work:
        calls = self._calls("gather", inputs)
        calls.gather(_many(outputs), _one(inputs), _root(opts))
        return self._run(calls, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        calls = self._calls("gather", input)
        calls.gather(output, input, _root(opts))
        return self._run(calls, opts)

    def scatter(self, outputs: SingleTensor, inputs: TensorList, opts: Any = None) -> Work:
        calls = self._calls("scatter", outputs)
        calls.inputs = _many(inputs)
        calls.scatter(_one(outputs), _many(inputs), _root(opts))
        return self._run(calls, opts)

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        calls = self._calls("all_to_all", inputs)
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
        calls = self._calls("all_to_all", input)
        calls.all_to_all_single(output, input, output_rows, input_rows)
        return self._run(calls, opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def barrier(self, opts: Any = None) -> Work:
        timeout, is_async = getattr(opts, "timeout", opts), _is_async(opts)
        if is_async or not seconds(timeout):
            return _started(self._runner.barrier(is_async))
        self._runner.barrier(is_async=True).wait(timeout)
        return _started(FINISHED)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """C++ passes the timeout in an options object."""
        self._runner.monitored_barrier(getattr(timeout, "timeout", timeout), wait_all_ranks)

    def send(self, tensors: SingleTensor, dstRank: int, tag: int) -> Work:
        return _started(self._runner.send(_one(tensors), dstRank, tag))

    def recv(self, tensors: SingleTensor, srcRank: int, tag: int) -> Work:
        return _started(self._runner.recv(_one(tensors), srcRank, tag))

    def recv_anysource(self, tensors: SingleTensor, tag: int) -> Work:
        return _started(self._runner.recv(_one(tensors), None, tag))

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._runner.begin_batch()

    def end_coalescing(self, device: torch.device | None = None) -> Work:
        return _started(self._runner.end_batch())

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        self._runner.set_timeout(timeout)

    def shutdown(self) -> None:
        if self.current_runner:
            self.current_runner.close()

    def abort(self) -> None:
        if self.current_runner:
            self.current_runner.abort()

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def _get_sequence_number_for_group(self) -> int:
        return self._runner.collective_count

    def _set_sequence_number_for_group(self) -> None:
        """The ranks need not agree on a first number, since all count from 0."""

    def _calls(self, title: str, inputs: SingleTensor) -> Calls:
        if isinstance(inputs, Tensor):
            return self._runner.calls(title, [inputs])
        if not inputs:
            raise InvalidArgumentError("the list of tensors is empty")
        return self._runner.calls(title, inputs)

    def _run(self, calls: Calls, opts: Any) -> Work:
        return _started(self._runner.run(calls, _is_async(opts)))


def runner_of(group: dist.ProcessGroup) -> Runner | None:
    """The runner of the group's oxccl backend, if it has such a backend."""
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
        if isinstance(backend := getattr(backend, "wrapped_pg", backend), Operations):
            return backend.current_runner
    return None


def _started(work: Work) -> Work:
    if STARTED.works is not None:
        STARTED.works.append(work)
    return work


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
