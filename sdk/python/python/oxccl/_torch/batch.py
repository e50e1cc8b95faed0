"""The calls that one thread makes between `start_coalescing` and `end_coalescing`."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from types import GeneratorType
from typing import Any

from torch import Tensor
from torch.futures import Future, collect_all

from .dynamo import skip_dynamo
from .frames import calling_frame
from .work import NO_TIMEOUT, Work


class OpenBatch:
    """A batch that the current thread has begun."""

    def __init__(self) -> None:
        self.works: list[Work] = []
        self._thread = threading.current_thread()
        self._manager = _entered_generator()

    def is_abandoned(self) -> bool:
        """Whether the manager's body raised, in which case PyTorch never ends the batch."""
        return self._manager is not None and self._manager.gi_frame is None

    def defers_waits(self) -> bool:
        """Whether this thread is in the manager's body, which waits for every call at its end."""
        is_in_body = self._manager is not None and self._manager.gi_suspended
        return is_in_body and threading.current_thread() is self._thread


def _entered_generator() -> "GeneratorType[Any, Any, Any] | None":
    """The generator of the `_coalescing_manager` that is being entered, if Python began the batch.

    PyTorch does not tell a backend that the manager's body has raised, but the generator does.
    """
    frame = calling_frame("_coalescing_manager")
    entered = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
    return getattr(entered, "gen", None)


@skip_dynamo
class Batch(Work):
    """The work of a batch that has ended."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__([result for work in works for result in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def _get_future(self) -> Future[list[Tensor]]:
        # Reading a part's value raises its error.
        return collect_all([work.get_future() for work in self._works]).then(
            lambda parts: [result for part in parts.value() for result in part.value()]
        )

    def _test(self) -> bool:
        return all(work._test() for work in self._works)
