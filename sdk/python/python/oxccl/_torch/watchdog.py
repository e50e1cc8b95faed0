"""Ends the process when a call on a GPU fails, as PyTorch does for NCCL.

The host does not wait for such a call, so the optimiser's kernels may be queued behind it already.
The failed call holds their stream. Releasing the stream would apply gradients that were never
reduced, and an exception cannot keep a program from saving the result.
"""

import os
import sys
import threading
import time
from contextlib import suppress

from .._native import DeviceRanks, backend_settings

_INTERVAL = 0.1
"""The seconds between checks."""

_watched: set["Watch"] = set()
_thread: threading.Thread | None = None


class Watch:
    """Watches one communicator until it is stopped."""

    def __init__(self, ranks: DeviceRanks) -> None:
        global _thread
        self._ranks = ranks
        self._continues = backend_settings().torch_continue_on_failure
        _watched.add(self)
        if _thread is None:
            _thread = threading.Thread(target=_run, name="oxccl-watchdog", daemon=True)
            _thread.start()

    def check(self) -> None:
        """If a call has failed, ends the process, or releases the stream if the user chose that."""
        if failure := self._ranks.unacknowledged_failure():
            if not self._continues:
                _end_process(failure)
            self._ranks.abort()

    def stop(self) -> None:
        _watched.discard(self)


def check_all() -> None:
    for watch in _watched.copy():
        watch.check()


def _run() -> None:
    while True:
        time.sleep(_INTERVAL)
        check_all()


def _end_process(failure: Exception) -> None:
    with suppress(Exception):
        sys.stdout.flush()
    text = (
        f"oxccl: a collective on a GPU failed: {failure}. The process ends here, so that no "
        "optimiser step or checkpoint uses its output. To get an exception instead, set "
        "OXCCL_TORCH_CONTINUE_ON_FAILURE=1\n"
    )
    try:
        os.write(2, text.encode())
    finally:
        # An ordinary exit would release the stream, and then run the program's exit handlers.
        os._exit(1)
