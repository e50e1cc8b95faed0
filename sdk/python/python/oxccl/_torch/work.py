"""What calls return to PyTorch, on whatever device."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError, Error
from .uncompiled import uncompiled

NO_TIMEOUT = timedelta(0)


@uncompiled
class Work(dist.Work):  # type: ignore[misc]
    """A call that has been started. This base is one that is over, and went well."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        """Whether the call is over, well or not."""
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
        """Whether the call is over. It raises if the call failed."""
        return True


FINISHED = Work([])
"""For blocking calls. PyTorch's Python would take `None`, but its C++ would crash on it."""


@uncompiled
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
    """A timeout of PyTorch's, in which zero or less is none."""
    return timeout.total_seconds() if timeout and timeout > NO_TIMEOUT else None


def overdue(limit: float | None) -> DeadlineError:
    """The error of a wait that ran out of time."""
    return DeadlineError(
        f"the call did not finish within the {limit:g} s of this wait, and goes on"
    )
