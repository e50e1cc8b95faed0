"""Orders staging copies with a group's background collectives on host memory.

The communicator runs collectives in order, but does not know of the copies around them.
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
    """The collectives that may still write to tensors, with the storages of those tensors."""

    def __init__(self) -> None:
        self.staged: dict[Staging, tuple[set[int], HostWork]] = {}
        """The collectives whose output has not been copied back yet."""
        self._direct: deque[tuple[set[int], Request]] = deque()
        self._adding = threading.RLock()

    def add(self, work: HostWork, last: Request, staging: Staging) -> None:
        """Records a call. `last` is the request that completes last."""
        storages = _storages(staging.written)
        if staging.copies_back:
            self.staged[staging] = storages, work
            # Asking for the future makes its thread do the copy, even if nobody waits.
            work.get_future().add_done_callback(lambda _: self.staged.pop(staging))
            return
        with self._adding:
            while self._direct and _is_complete(self._direct[0][1]):
                self._direct.popleft()
            self._direct.append((storages, last))

    def wait_for(self, tensors: Sequence[Tensor], is_copied: bool) -> None:
        """Waits for the calls that write to `tensors`, if they or the next call use a copy."""
        if not (self.staged or (is_copied and self._direct)):
            return
        storages = _storages(tensors)
        for written, work in self.staged.copy().values():
            if written & storages:
                work.wait()
        for written, request in self._direct.copy() if is_copied else ():
            if written & storages:
                request.wait()


def _is_complete(request: Request) -> bool:
    try:
        return request.peek()
    except Error:
        return True


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
