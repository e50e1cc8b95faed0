"""Keeps copies in order with a group's background collectives on host memory.

The communicator runs collectives in order, but knows nothing of the copies before and after them.
"""

import threading
from collections import deque
from collections.abc import Iterable, Sequence

from torch import Tensor

from .._errors import Error
from .._native import Request
from .host import HostWork
from .staging import Staging


class Writers:
    """The collectives that may still write to tensors, and the storages of those."""

    def __init__(self) -> None:
        self.staged: dict[Staging, tuple[set[int], HostWork]] = {}
        """Those whose output has yet to be copied back."""
        self._direct: deque[tuple[set[int], Request]] = deque()
        self._adding = threading.RLock()

    def add(self, work: HostWork, last: Request, staging: Staging) -> None:
        """Notes a call, of whose requests `last` ends last."""
        storages = _storages(staging.written)
        if staging.copies_back:
            self.staged[staging] = storages, work
            # The future's thread copies, even if nobody waits.
            work.get_future().add_done_callback(lambda _: self.staged.pop(staging))
            return
        with self._adding:
            while self._direct and _is_over(self._direct[0][1]):
                self._direct.popleft()
            self._direct.append((storages, last))

    def wait_for(self, tensors: Sequence[Tensor], is_copied: bool) -> None:
        """Waits for the calls that write to `tensors`, where they or the next call need a copy."""
        if not (self.staged or (is_copied and self._direct)):
            return
        storages = _storages(tensors)
        for written, work in self.staged.copy().values():
            if written & storages:
                work.wait()
        for written, request in self._direct.copy() if is_copied else ():
            if written & storages:
                request.wait()


def _is_over(request: Request) -> bool:
    try:
        return request.test()
    except Error:
        return True


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
