"""Runs a group's calls on the device of their tensors, and closes its communicators."""

import atexit
import sys
from collections import deque

import torch
from torch import Tensor

from .._native import HostComm, Request
from .any_source import AnySourceMatcher
from .calls import Calls, tag_of
from .device import OPEN_GPUS, GpuComm, check_gpus
from .host import FutureThreads, HostWork, Receive
from .order import Writers
from .staging import Staging
from .watchdog import check_all, prepare_aborts_at_exit
from .work import FINISHED, Batch, Work

_OPEN: list["Runner"] = []


class Runner:
    """One rank's communicators and threads. `limit` is the group's timeout, in seconds."""

    def __init__(self, comm: HostComm, limit: float | None) -> None:
        self._comm, self._rank, self._size = comm, comm.rank, comm.size
        self._gpu: GpuComm | None = None
        self._future_threads = FutureThreads()
        self._matcher = AnySourceMatcher(comm, limit)
        self.writers = Writers()
        self.recent: deque[Work] = deque(maxlen=256)
        """Keeps alive works that only PyTorch's C++ holds, which cannot wait for a freed work."""
        self._batch: list[Work] | None = None
        _OPEN.append(self)

    def calls(self, like: Tensor | None, on_host: bool = False) -> Calls:
        """An empty list of calls, for tensors on the device of `like`."""
        return Calls(Staging(like, on_host, self.writers.wait_for), self._rank, self._size)

    def run(self, calls: Calls, is_async: bool) -> Work:
        """Runs collective calls."""
        staging = calls.staging
        check_gpus()
        if staging.device.type != "cpu":
            self._gpu = self._gpu or GpuComm(self._comm, staging.device)
            return self._add_to_batch(self._gpu.enqueue(calls.list, staging, is_async))
        staging.begin()
        if not is_async:
            self._comm.run_group(calls.list)
            staging.finish()
            return FINISHED
        requests = self._start(calls)
        work = HostWork(requests, staging, self._future_threads.in_order)
        if staging.written:
            self.writers.add(work, requests[-1], staging)
        return self._add_to_batch(work)

    def barrier(self, is_async: bool) -> Work:
        if self._gpu:
            self._gpu.drain()
        # Synchronise, so that `run` can see whether other groups' calls failed.
        for device in {gpu.device for gpu in OPEN_GPUS.copy()}:
            torch.cuda.current_stream(device).synchronize()
        calls = self.calls(None)
        calls.staging.follows = list(self.writers.staged)
        calls.barrier()
        return self.run(calls, is_async)

    # A GPU runs sends and receives in order unless they are grouped, and PyTorch does not tell a
    # Python backend which belong together. They go through the host, where order does not matter.

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        calls = self.calls(tensor, on_host=True)
        calls.send(tensor, peer, tag)
        calls.staging.begin()
        check_gpus()
        return self._add_to_batch(
            HostWork(self._start(calls), calls.staging, self._future_threads.unordered)
        )

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        calls = self.calls(tensor, on_host=True)
        into = calls.staging.output([tensor])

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
        return Batch(works)

    def abort(self) -> None:
        if self._gpu:
            self._gpu.abort()
        self._comm.abort()
        self.close()

    def close(self) -> None:
        if self not in _OPEN:
            return
        _OPEN.remove(self)
        self._matcher.close()
        self.recent.clear()
        try:
            if self._gpu:
                self._gpu.close()
        finally:
            self._comm.close()
            self._future_threads.close()

    def _start(self, calls: Calls) -> list[Request]:
        return [self._comm.start(call, calls.staging.held) for call in calls.list]

    def _add_to_batch(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work


@atexit.register
def _end_all() -> None:
    """After an uncaught exception, calls in flight may never be matched, so they are aborted."""
    check_all()
    end = Runner.close
    if hasattr(sys, "last_value"):
        prepare_aborts_at_exit()
        end = Runner.abort
    for runner in _OPEN[::-1]:
        end(runner)
