"""Closing and aborting communicators."""

from types import TracebackType
from typing import Self

from . import _native


class Closable:
    """Closed by a `with` block, when its last reference is dropped, or at interpreter exit.

    A block that raises aborts the communicator first, so that no peer waits for missing calls.
    """

    _comm: _native.HostComm | _native.DeviceComm

    def abort(self) -> None:
        """Makes every call fail, here and soon on the other ranks. Any thread may call it."""
        self._comm.abort()

    def close(self) -> None:
        """Waits for the calls that were started, and until the peers have received their data.

        It aborts instead if another thread is in a blocking call, or a host receive is unfinished.
        """
        self._comm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.abort()
        try:
            self._report()
        finally:
            self.close()

    def _report(self) -> None:
        """Raises any failure that would otherwise go unreported."""
