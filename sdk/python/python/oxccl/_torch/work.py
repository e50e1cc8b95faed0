"""The `Work` objects that calls return to PyTorch, on any device."""

import inspect
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError, Error
from .dynamo import skip_dynamo

NO_TIMEOUT = timedelta(0)


@skip_dynamo
class Work(dist.Work):  # type: ignore[misc]
    """A call that has been started. This base class is a call that has already succeeded."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        """Whether the call has succeeded or failed."""
        try:
            return self._test()
        except Error:
            return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            self._test()
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Future[list[Tensor]]:
        if self._results and self._results[0].dtype is torch.float16 and _is_called_by_backward():
            # DDP's C++ hook for fp16 needs a future that C++ knows to hold tensors, and Python can
            # make only a completed one.
            self.wait()
            typed: Future[list[Tensor]] = torch._C.fork(self.result)
            return typed
        return self._get_future()

    def _get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._results)
        return future

    def _test(self) -> bool:
        """Whether the call has completed. Raises if the call failed."""
        return True


def _is_called_by_backward() -> bool:
    """Whether this function's caller was called by the backward pass's C++, and not by Python."""
    own = inspect.currentframe()
    caller = own and own.f_back and own.f_back.f_back
    # A rank that has run out of data under `join` runs DDP's hook in place of a backward pass.
    entries = ("_engine_run_backward", "_match_all_reduce_for_bwd_pass")
    return caller is None or caller.f_code.co_name in entries


def wants_flight_recorder() -> bool:
    """Whether the user has asked for PyTorch's flight recorder."""
    size = os.getenv("TORCH_FR_BUFFER_SIZE") or os.getenv("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return size not in (None, "", "0")


def result_future(work: Work) -> Future[object]:
    """A future of the work's `WorkResult`, from which the flight recorder learns of completion.

    The recorder asks for it in every call if a work has it, and a future needs a thread to complete
    it. So works have it only if the user has asked for the recorder.
    """
    results = torch._C._distributed_c10d.WorkResult
    return work.get_future().then(
        lambda _: results.SUCCESS if work.is_success() else results.COMM_ERROR
    )


class FinishedWork(Work):
    """A blocking call."""

    if wants_flight_recorder():
        get_future_result = result_future


FINISHED = FinishedWork([])
"""Returned by blocking calls. PyTorch's Python accepts `None`, but its C++ crashes on it."""


def seconds(timeout: timedelta | None) -> float | None:
    """Converts a PyTorch timeout to seconds. Zero or less means no timeout."""
    return timeout.total_seconds() if timeout and timeout > NO_TIMEOUT else None


def wait_timeout_error(limit: float | None) -> DeadlineError:
    """The error for a wait that timed out."""
    return DeadlineError(
        f"the call did not finish within the {limit:g} s of this wait, and is still running"
    )
