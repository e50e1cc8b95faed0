"""Runs a group's calls on the device of their tensors."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError, PeerGoneError
from .._native import KINDS, Call, HostComm, Request
from . import GLOO
from .batch import Batch, OpenBatch
from .calls import Calls, tag_of
from .device import OPEN_GPUS, GpuComm, check_gpus
from .elements import PLAIN_REDUCTIONS
from .gpu_transfers import GpuTransfer, ListedBatch, listed_batch_frame, may_stay_on_gpu
from .host import Collective, Receive, Transfer
from .monitored_barrier import MonitoredBarrier
from .order import Writers
from .profiler import ProfilerEvent, is_profiling
from .rendezvous import limit_of, user_timeout
from .resources import GroupResources
from .staging import Staging
from .work import FINISHED, Work, seconds

_ALL_REDUCE = KINDS["all_reduce"]
_AllreduceOptions = dist.AllreduceOptions


class GroupOptions(NamedTuple):
    """What a group passes on to the groups that are split or shrunk from it."""

    name: str
    """The backend that the program asked for: oxccl or Gloo."""
    via_host: bool
    """Whether GPU tensors are copied through the host, as Gloo copies them.

    That needs no plugin, lets a rank use any number of GPUs, and makes every failure an exception.
    """
    is_tracked: bool = True
    """Whether `destroy_process_group` closes the group."""


class Runner(GroupResources):
    """Runs one rank's calls in one group."""

    def __init__(
        self, options: GroupOptions, comm: HostComm, timeout: timedelta, parent: HostComm | None
    ) -> None:
        super().__init__(comm, parent, options.is_tracked)
        self.options, self.rank, self.size = options, comm.rank, comm.size
        self.collective_count = 0
        self._writers = Writers()
        self._batches: dict[int, OpenBatch] = {}
        """The open batch of each thread."""
        self._listed_batch = ListedBatch()
        self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        """Applies to calls in progress too. OXCCL_TIMEOUT wins, where the user has set it."""
        if user_timeout() is None:
            self.comm.timeout = limit_of(timeout.total_seconds())
            for gpu in self._gpus():
                gpu.set_timeout(self.comm.timeout)
        self._matcher.limit = self.comm.timeout

    def calls(self, title: str, inputs: Sequence[Tensor], on_host: bool = False) -> Calls:
        """An empty list of calls, for tensors on the device of `inputs`."""
        like = inputs[0] if inputs else None
        staging = Staging(like, on_host or self.options.via_host, self._writers.wait_for)
        return Calls(title, inputs, staging, self.rank, self.size)

    def try_plain_all_reduce(self, tensors: Any, options: Any, max_bytes: int) -> bool:
        """Runs a blocking all-reduce of a CPU tensor that needs no copy, or returns False.

        Such a call takes a few microseconds, and the general path would double that.
        """
        if type(options) is not _AllreduceOptions or options.asyncOp or len(tensors) != 1:
            return False
        tensor = tensors[0]
        plain = PLAIN_REDUCTIONS.get((tensor.dtype, hash(options.reduceOp)))
        if not (
            plain
            and type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not (tensor.is_neg() or self._writers.staged or is_profiling())
            and tensor.nbytes <= max_bytes
        ):
            return False
        if OPEN_GPUS:
            check_gpus()
        self.collective_count += 1
        at, count = tensor.data_ptr(), tensor.numel()
        self.comm.run(Call(_ALL_REDUCE, plain[0], at, count, at, count, plain[1]))
        return True

    def run(self, calls: Calls, is_async: bool) -> Work:
        """Runs collective calls."""
        staging = calls.staging
        check_gpus()
        self.collective_count += 1
        self._profile(calls, is_async)
        if not staging.is_on_host:
            self._gpu = self._gpu or GpuComm(self.comm, staging.device)
            return self._add_to_batch(self._gpu.enqueue(calls.list, staging, is_async))
        staging.begin()
        if not is_async:
            self.comm.run_group(calls.list)
            staging.finish()
            return FINISHED
        requests = self._start(calls)
        work = Collective(requests, staging, self._future_threads.in_order)
        if staging.written:
            self._writers.add(work, requests[-1], staging)
        if staging.event:
            # The future's thread ends the event when the call completes, and not at the wait.
            work.get_future()
        return self._add_to_batch(work)

    def wait_for_ranks(self) -> None:
        """Waits for the other ranks, in a call that the program did not make."""
        self.comm.run(Call(KINDS["barrier"]))

    def barrier(self, is_async: bool) -> Work:
        if self._gpu:
            self._gpu.drain()
        # Synchronise, so that `run` can see whether other groups' calls failed.
        for device in {gpu.device for gpu in OPEN_GPUS.copy()}:
            torch.cuda.current_stream(device).synchronize()
        calls = self.calls("barrier", [])
        calls.staging.follows = list(self._writers.staged)
        calls.barrier()
        return self.run(calls, is_async)

    def monitored_barrier(self, timeout: timedelta | None, names_all: bool) -> None:
        """A negative `timeout`, or none, stands for the group's."""
        limit = self.comm.timeout
        self._monitored_barrier = self._monitored_barrier or MonitoredBarrier(self.comm.duplicate())
        own_limit = 0 if timeout == timedelta(0) else seconds(timeout) or limit
        self._monitored_barrier.run(own_limit, limit, names_all)

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        if self._stays_on_gpu(tensor, peer, tag):
            return self._transfer_on_gpu("send", tensor, peer)
        calls = self.calls("send", [tensor], on_host=True)
        calls.send(tensor, peer, tag)
        self._profile(calls, is_async=True)
        calls.staging.begin()
        check_gpus()
        return self._add_to_batch(
            Transfer(self._start(calls), calls.staging, self._future_threads.unordered)
        )

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        if peer is None and not self.options.via_host and may_stay_on_gpu(tensor, tag):
            raise InvalidArgumentError(
                "a receive from any rank into a GPU tensor needs a tag other than 0, in the send "
                "too. With tag 0 a message stays on the GPU, where a receive must name its sender"
            )
        if peer is not None and self._stays_on_gpu(tensor, peer, tag):
            return self._transfer_on_gpu("recv", tensor, peer)
        calls = self.calls("recvAnySource" if peer is None else "recv", [tensor], on_host=True)
        into = calls.staging.output([tensor])
        self._profile(calls, is_async=True)

        def post(source: int) -> Request:
            calls.recv(tensor, into, source, tag)
            return self._start(calls)[0]

        if peer is None:
            open = self._matcher.receive(tag_of(tag), post)
            return self._add_to_batch(
                Receive(open, calls.staging, self._future_threads.unordered, open.source)
            )
        with self._matcher.lock:
            request = post(peer)
        return self._add_to_batch(
            Receive(request, calls.staging, self._future_threads.unordered, lambda: peer)
        )

    def _stays_on_gpu(self, tensor: Tensor, peer: int, tag: int) -> bool:
        """Both ranks must come to the same answer, without asking each other."""
        if self.options.via_host or not may_stay_on_gpu(tensor, tag):
            return False
        if self._open_batch() or listed_batch_frame():
            # A batch uses the group's GPU communicator, which takes every rank to create. PyTorch
            # promises that all are here only if this is the group's first collective call.
            return self._gpu is not None or self.collective_count == 0
        # A send to this rank itself would block the receive behind it.
        return peer != self.rank

    def _transfer_on_gpu(self, kind: str, tensor: Tensor, peer: int) -> Work:
        """As in PyTorch's NCCL backend, a batch runs among the group's collectives. Any other
        transfer has a communicator and a stream for its pair of ranks, and so blocks no other peer.
        """
        batch = self._open_batch()
        frame = None if batch else listed_batch_frame()
        is_alone = not (batch or frame)
        # A pair's communicator numbers its ranks 0 and 1. `Calls` rejects a peer that is no rank.
        position = int(peer > self.rank) if is_alone and 0 <= peer < self.size else peer
        calls = self.calls(kind, [tensor])
        if kind == "send":
            calls.send(tensor, position, 0)
        else:
            calls.recv(tensor, calls.staging.output([tensor]), position, 0)
        check_gpus()
        self._profile(calls, is_async=True)

        transfer = GpuTransfer(calls, peer, batch)
        if is_alone:
            GpuTransfer.enqueue_together(self._pair_gpu(peer, tensor.device), [transfer])
            return transfer
        gpu = self._gpu = self._gpu or GpuComm(self.comm, tensor.device)
        if batch:
            batch.works.append(transfer)
        elif frame and (whole := self._listed_batch.add(frame, transfer)):
            GpuTransfer.enqueue_together(gpu, whole)
        return transfer

    def _pair_gpu(self, peer: int, device: torch.device) -> GpuComm:
        """The first call for a peer waits for that peer."""
        if peer not in self._pair_gpus:
            self._pairs[peer] = self.comm.subset(sorted([self.rank, peer]))
            self._pair_gpus[peer] = GpuComm(self._pairs[peer], device)
        return self._pair_gpus[peer]

    def begin_batch(self) -> None:
        self._batches[threading.get_ident()] = OpenBatch()

    def end_batch(self) -> Work:
        batch = self._batches.pop(threading.get_ident(), None)
        works: list[Work] = []
        if batch:
            # The works refer to the batch, and a cycle would keep their tensors allocated.
            works, batch.works = batch.works, []
        transfers = [work for work in works if isinstance(work, GpuTransfer)]
        if transfers and self._gpu:
            GpuTransfer.enqueue_together(self._gpu, transfers)
        return Batch(works)

    def _start(self, calls: Calls) -> list[Request]:
        return [self.comm.start(call, calls.staging.held) for call in calls.list]

    def _profile(self, calls: Calls, is_async: bool) -> None:
        if is_profiling():
            # All of Gloo's events are asynchronous.
            name = self.options.name
            title, is_async = f"{name}:{calls.title}", is_async or name == GLOO
            calls.staging.event = ProfilerEvent(title, calls.inputs, is_async)

    def _open_batch(self) -> OpenBatch | None:
        batch = self._batches.get(threading.get_ident()) if self._batches else None
        if batch and batch.is_abandoned():
            self.end_batch()
            return None
        return batch

    def _add_to_batch(self, work: Work) -> Work:
        if batch := self._open_batch():
            batch.works.append(work)
            if isinstance(work, Transfer):
                work.batch = batch
        return work

    def shrink(self, excluded: list[int], aborts: bool, timeout: timedelta) -> "Runner":
        """A runner for the ranks that are not excluded. With `aborts`, calls in progress fail."""
        if aborts:
            self._abort_calls()
        comm = self.comm.shrink(excluded)
        # PyTorch works out the new ranks from the list alone.
        if missing := self.size - len(set(excluded)) - comm.size:
            comm.close()
            raise PeerGoneError(
                f"shrink_group found {missing} more of the ranks dead or late than the {excluded} "
                "that it was given. Call it again with every lost rank in the list"
            )
        return Runner(self.options, comm, timeout, self.parent and comm.duplicate())
