"""How a communicator ends."""

from types import TracebackType
from typing import Self

from . import _native


class Closable:
    """What is closed by a `with` block, with its last reference, or when the interpreter exits.

    A block that raises aborts it first, so that nobody waits for calls that will not come.
    """

    _ranks: _native.Ranks | _native.DeviceRanks

    def abort(self) -> None:
        """Makes every call fail, here and soon on the other ranks. Any thread may call it."""
        self._ranks.abort()

    def close(self) -> None:
        """Waits for the calls that were started, and until peers have what was sent.

        It aborts if another thread is in a blocking call, or a receive on the host is unfinished.
        """
        self._ranks.close()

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
        """Raises a failure that nothing else would."""
