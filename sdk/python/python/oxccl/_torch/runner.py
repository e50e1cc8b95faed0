"""Runs a group's calls on the device of their tensors, and closes its communicators."""

import atexit
import sys
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import PeerGoneError
from .._native import KINDS, Call, HostComm, Request
from . import GLOO
from .any_source import AnySourceMatcher
from .calls import Calls, tag_of
from .device import OPEN_GPUS, GpuComm, check_gpus
from .elements import PLAIN_REDUCTIONS
from .host import Collective, FutureThreads, Receive, Transfer
from .monitored_barrier import MonitoredBarrier
from .order import Writers
from .profiler import ProfilerEvent, is_profiling
from .rendezvous import time_limit, user_timeout
from .staging import Staging
from .watchdog import check_all, prepare_aborts_at_exit
from .work import FINISHED, Batch, Work, seconds

_ALL_REDUCE = KINDS["all_reduce"]
_AllreduceOptions = dist.AllreduceOptions

_OPEN: list["Runner"] = []
"""The runners that have not finished closing."""


class Runner:
    """One rank's communicators and threads, for a group of the backend `name`.

    The default group has a `parent`, from which `jobs` takes the communicators of other groups.
    """

    def __init__(
        self,
        name: str,
        comm: HostComm,
        timeout: timedelta,
        parent: HostComm | None = None,
        started_job: bool = False,
    ) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.parent, self.started_job = parent, started_job
        self.collective_count = 0
        self.recent: deque[Work] = deque(maxlen=256)
        """Keeps alive works that only PyTorch's C++ holds, which cannot wait for a freed work."""
        self._name = name
        self._gpu: GpuComm | None = None
        self._monitored_barrier: MonitoredBarrier | None = None
        self._future_threads = FutureThreads()
        self._matcher = AnySourceMatcher(comm)
        self._writers = Writers()
        self._batch: list[Work] | None = None
        self._is_closing = False
        self.set_timeout(timeout)
        _OPEN.append(self)

    def set_timeout(self, timeout: timedelta) -> None:
        """Applies to calls in progress too. OXCCL_TIMEOUT wins, where the user has set it."""
        if user_timeout() is None:
            self.comm.timeout = time_limit(timeout)
            if self._gpu:
                self._gpu.set_timeout(self.comm.timeout)
        self._matcher.limit = self.comm.timeout

    def failure(self) -> Exception | None:
        return self.comm.failure()

    # Calls.

    def calls(self, title: str, inputs: Sequence[Tensor], on_host: bool = False) -> Calls:
        """An empty list of calls, for tensors on the device of `inputs`.

        Gloo copies GPU tensors through the host, which lets a rank use any number of GPUs and
        needs no plugin, so a group that replaces Gloo does the same.
        """
        like = inputs[0] if inputs else None
        staging = Staging(like, on_host or self._name == GLOO, self._writers.wait_for)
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

    def meet(self) -> None:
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

    # A GPU runs sends and receives in order unless they are grouped, and programs for Gloo do not
    # group them. They go through the host, where order does not matter.

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        calls = self.calls("send", [tensor], on_host=True)
        calls.send(tensor, peer, tag)
        self._profile(calls, is_async=True)
        calls.staging.begin()
        check_gpus()
        return self._add_to_batch(
            Transfer(self._start(calls), calls.staging, self._future_threads.unordered)
        )

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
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

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Work:
        works, self._batch = self._batch or [], None
        for work in works:
            if isinstance(work, Transfer):
                work.is_in_open_batch = False
        return Batch(works)

    def _start(self, calls: Calls) -> list[Request]:
        return [self.comm.start(call, calls.staging.held) for call in calls.list]

    def _profile(self, calls: Calls, is_async: bool) -> None:
        if is_profiling():
            # All of Gloo's events are asynchronous.
            title, is_async = f"{self._name}:{calls.title}", is_async or self._name == GLOO
            calls.staging.event = ProfilerEvent(title, calls.inputs, is_async)

    def _add_to_batch(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
            if isinstance(work, Transfer):
                work.is_in_open_batch = True
        return work

    # Shrinking and closing.

    def shrink(self, excluded: list[int], aborts: bool, timeout: timedelta) -> "Runner":
        """A runner for the ranks that are not excluded. With `aborts`, calls in progress fail."""
        if aborts:
            if self._gpu:
                self._gpu.abort()
            self.comm.abort()
        comm = self.comm.shrink(excluded)
        # PyTorch works out the new ranks from the list alone.
        if missing := self.size - len(set(excluded)) - comm.size:
            comm.close()
            raise PeerGoneError(
                f"shrink_group found {missing} more of the ranks dead or late than the {excluded} "
                "that it was given. Call it again with every lost rank in the list"
            )
        return Runner(self._name, comm, timeout, self.parent and comm.duplicate())

    def abort(self) -> None:
        if self._gpu:
            self._gpu.abort()
        self.comm.abort()
        self._begin_closing()
        self._finish_closing()

    def close(self) -> None:
        """Closes the group. A subgroup with unfinished calls closes in the background.

        PyTorch closes one group after another, the default group last. If a subgroup waited here,
        a peer that waits for this rank in another group would never hear that it has left.
        """
        is_busy = self._begin_closing()
        if self.parent:
            _finish_all([runner for runner in _OPEN if runner._is_closing])
        elif not is_busy:
            self._finish_closing()
        elif self._gpu:
            self._gpu.close()

    def _begin_closing(self) -> bool:
        """Returns whether calls on the host are unfinished."""
        if not self._is_closing:
            self._is_closing = True
            self._matcher.close()
            self._future_threads.stop()
            self.recent.clear()
            if self._monitored_barrier:
                self._monitored_barrier.begin_closing()
            if self.parent:
                self.parent.begin_closing()
        return self.comm.begin_closing()

    def _finish_closing(self) -> None:
        if self not in _OPEN:
            return
        _OPEN.remove(self)
        try:
            if self._gpu:
                self._gpu.close()
        finally:
            monitor = self._monitored_barrier.comm if self._monitored_barrier else None
            for comm in filter(None, (self.comm, self.parent, monitor)):
                comm.close()
            self._future_threads.join()


def _finish_all(runners: list[Runner]) -> None:
    for runner in reversed(runners):
        runner._finish_closing()


@atexit.register
def _end_all() -> None:
    """After an uncaught exception, calls in flight may never be matched, so they are aborted."""
    check_all()
    if hasattr(sys, "last_value"):
        prepare_aborts_at_exit()
        for runner in _OPEN[::-1]:
            runner.abort()
    # Leave every group before waiting for any, as `close` explains.
    for runner in _OPEN:
        runner._begin_closing()
    _finish_all(_OPEN.copy())
