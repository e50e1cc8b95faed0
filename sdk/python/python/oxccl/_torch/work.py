"""The `Work` objects that calls return to PyTorch, on any device."""

from collections.abc import Sequence
from datetime import timedelta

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
        future: Future[list[Tensor]] = Future()
        future.set_result(self._results)
        return future

    def _test(self) -> bool:
        """Whether the call has completed. Raises if the call failed."""
        return True


FINISHED = Work([])
"""Returned by blocking calls. PyTorch's Python accepts `None`, but its C++ crashes on it."""


@skip_dynamo
class Batch(Work):
    """The calls that were made inside a coalescing manager."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__([result for work in works for result in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def get_future(self) -> Future[list[Tensor]]:
        raise NotImplementedError("a batch of calls has no future; use its wait()")

    def _test(self) -> bool:
        return all(work._test() for work in self._works)


def seconds(timeout: timedelta | None) -> float | None:
    """Converts a PyTorch timeout to seconds. Zero or less means no timeout."""
    return timeout.total_seconds() if timeout and timeout > NO_TIMEOUT else None


def wait_timeout_error(limit: float | None) -> DeadlineError:
    """The error for a wait that timed out."""
    return DeadlineError(
        f"the call did not finish within the {limit:g} s of this wait, and is still running"
    )
