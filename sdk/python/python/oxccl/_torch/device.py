"""Calls on a GPU's streams."""

import time
import warnings
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.futures import Future

from .._errors import Error, InvalidArgumentError
from .._native import Call, HostComm
from .dynamo import skip_dynamo
from .staging import Staging
from .watchdog import WatchedComm
from .work import FINISHED, NO_TIMEOUT, Work, seconds, wait_timeout_error

OPEN_GPUS: list["GpuComm"] = []
"""The open GPU communicators of all groups."""


def check_gpus() -> None:
    """Raises any group's unraised GPU failure, since the failed call's output may be in use."""
    for gpu in OPEN_GPUS.copy():
        if not gpu.has_raised:
            gpu.check()


class GpuComm:
    """The communicator of a group, or of a pair of its ranks, on one device.

    Creating it is a collective call.
    """

    def __init__(self, comm: HostComm, device: torch.device) -> None:
        self.device = device
        self.side_stream = torch.cuda.Stream(device)
        """The stream for sends, receives and calls with `async_op`."""
        self._comm = comm.on_device("rocm" if torch.version.hip else "cuda", device.index)
        self._is_open, self.has_raised, self._side_is_ahead = True, False, False
        self._failure: Exception | None = None
        self._watch = WatchedComm(self._comm)
        OPEN_GPUS.append(self)

    def enqueue(self, calls: Sequence[Call], staging: Staging, is_async: bool) -> Work:
        """Enqueues calls after the work on the current stream."""
        if is_async:
            return self.enqueue_async(calls, [staging])[0]
        self._check_accepts([staging])
        current = torch.cuda.current_stream(self.device)
        # The call waits for earlier calls anyway, but not for their staging copies.
        if self._side_is_ahead and not torch.cuda.is_current_stream_capturing():
            current.wait_stream(self.side_stream)
            self._side_is_ahead = False
        # The allocator reuses freed memory only on the same stream, so nothing needs holding.
        self._enqueue_on(current, calls, [staging])
        return FINISHED

    def enqueue_async(self, calls: Sequence[Call], stagings: Sequence[Staging]) -> list["GpuWork"]:
        """Enqueues calls as one group on the side stream, and returns a work for each staging."""
        self._check_accepts(stagings)
        current = torch.cuda.current_stream(self.device)
        self.side_stream.wait_stream(current)
        self._side_is_ahead = True
        with torch.cuda.stream(self.side_stream):
            self._enqueue_on(self.side_stream, calls, stagings)
        return [GpuWork(self, staging, current) for staging in stagings]

    def _check_accepts(self, stagings: Sequence[Staging]) -> None:
        for staging in stagings:
            if staging.device != self.device:
                raise InvalidArgumentError(
                    f"this rank of the group works on {self.device}, and got a tensor on "
                    f"{staging.device}; give each device a process, or a group"
                )
        self.check()
        if not self._is_open:
            raise InvalidArgumentError("the group has been destroyed")

    def _enqueue_on(
        self, current: torch.cuda.Stream, calls: Sequence[Call], stagings: Sequence[Staging]
    ) -> None:
        for staging in stagings:
            staging.begin()
        self._comm.enqueue([(current.cuda_stream, call) for call in calls])
        for staging in stagings:
            staging.finish()

    def set_timeout(self, limit: float | None) -> None:
        if self._is_open:
            self._comm.set_timeout(limit)

    def check(self) -> None:
        """Raises if the communicator has failed, which a stream cannot report."""
        if self._is_open and (failure := self._comm.failure()):
            self._record_failure(failure)
        if self._failure:
            self.has_raised = True
            raise self._failure

    def drain(self) -> None:
        """Waits for the calls, their copies and the current stream, and raises if a call failed."""
        try:
            if self._is_open:
                self._watch.synchronize()
        except Error as error:
            self._record_failure(error)
            self.has_raised = True
            raise
        self.side_stream.synchronize()
        torch.cuda.current_stream(self.device).synchronize()

    def abort(self) -> None:
        """Aborts, and releases the streams.

        It does not wait for the streams, which may be blocked by a group that is aborted next.
        """
        if not self._is_open:
            return
        self._comm.abort()
        self._failure, self.has_raised = self._comm.failure(), True
        self._detach()

    def close(self) -> None:
        if not self._is_open:
            return
        comm = self._comm
        try:
            self._watch.synchronize()
        except Error as error:
            self._record_failure(error)
            self._watch.release()
            if not self.has_raised:
                text = f"the last calls on {self.device} failed, and their output is wrong: {error}"
                warnings.warn(text, RuntimeWarning, stacklevel=1)
        finally:
            self._detach()
            comm.close()

    def _record_failure(self, failure: Exception) -> None:
        """Stores a failure to raise later, unless the watchdog ends the process because of it."""
        self._watch.check()
        self._failure = failure

    def _detach(self) -> None:
        """Drops the communicator, which then closes in the background."""
        OPEN_GPUS.remove(self)
        self._watch.stop()
        self._is_open = False
        del self._comm, self._watch


@skip_dynamo
class GpuWork(Work):
    """Calls on the side stream.

    The allocator may reuse a tensor's memory for later work on `origin` as soon as the tensor is
    dropped. The tensors are therefore held until `origin` has waited for the calls.
    `record_stream` is used only if it never waits, because that delays reuse for much longer.
    """

    def __init__(self, gpu: GpuComm, staging: Staging, origin: torch.cuda.Stream) -> None:
        super().__init__(staging.results)
        self._gpu, self._origin, self._held = gpu, origin, staging.held
        self._done = gpu.side_stream.record_event()
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        """Makes the current stream wait. As with NCCL, the host waits too if there is a timeout."""
        if limit := seconds(timeout):
            began = time.monotonic()
            while not self._done.query():
                if (waited := time.monotonic() - began) > limit:
                    raise wait_timeout_error(limit)
                time.sleep(min(waited / 8, 0.005))
        current = torch.cuda.current_stream(self._gpu.device)
        current.wait_event(self._done)
        if current == self._origin:
            self._held = []
        self._gpu.check()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def _get_future(self) -> Future[list[Tensor]]:
        """A future that is complete at once, and makes the streams of its users wait."""
        if self._future is None:
            self._future = Future(devices=[self._gpu.device])
            with torch.cuda.stream(self._gpu.side_stream):
                self._future.set_result(self._results)
        return self._future

    def _test(self) -> bool:
        is_complete = bool(self._done.query())
        self._gpu.check()
        return is_complete

    def __del__(self) -> None:
        for tensor in self._held:
            tensor.record_stream(self._gpu.side_stream)
