"""Ends the process when a call on a GPU fails, as PyTorch does for NCCL.

The host does not wait for such a call, so the optimiser's kernels may already be queued behind it.
The failed call blocks their stream. Releasing the stream would apply gradients that were never
reduced, and an exception cannot stop a program from saving the result.
"""

import os
import sys
import threading
import time
from contextlib import suppress

from .._errors import Error
from .._native import DeviceComm, backend_settings

_INTERVAL = 0.1
"""The seconds between checks."""
_EXIT_WAIT = 2
"""The seconds that calls get to finish after an uncaught exception."""

_watched: set["WatchedComm"] = set()
_thread: threading.Thread | None = None


class WatchedComm:
    """Watches one communicator until it is stopped."""

    def __init__(self, comm: DeviceComm) -> None:
        global _thread
        self._comm = comm
        self._continues = backend_settings().torch_continue_on_failure
        _watched.add(self)
        if _thread is None:
            _thread = threading.Thread(target=_run, name="oxccl-watchdog", daemon=True)
            _thread.start()

    def check(self) -> None:
        """If a call has failed, ends the process, or releases the stream if the user chose to."""
        if failure := self._comm.unacknowledged_failure():
            self._exit_unless_continuing(f"failed: {failure}")
            self._comm.abort()

    def synchronize(self) -> None:
        """Waits for the calls. A signal handler that raises aborts them, which is a failure too."""
        try:
            self._comm.synchronize_internal()
        except Error:
            raise
        except BaseException as interruption:
            if self._comm.failure():
                self._exit_unless_continuing(f"was interrupted by {interruption!r}")
            raise

    def release(self) -> None:
        """Releases the stream after a failure, or exits if that interrupts a graph's call."""
        if failure := self._comm.release_and_wait():
            self._exit_unless_continuing(f"failed: {failure}")

    def prepare_abort_at_exit(self) -> None:
        """Stops later exit handlers from saving the output of calls that the abort interrupts."""
        if not self._continues and not self._comm.passes_calls_within(_EXIT_WAIT):
            _end_process("was unfinished after an uncaught exception")

    def _exit_unless_continuing(self, event: str) -> None:
        if not self._continues:
            self._comm.deliver_failure()
            _end_process(event)

    def stop(self) -> None:
        _watched.discard(self)


def check_all() -> None:
    for watch in _watched.copy():
        watch.check()


def prepare_aborts_at_exit() -> None:
    for watch in _watched.copy():
        watch.prepare_abort_at_exit()


def _run() -> None:
    while True:
        time.sleep(_INTERVAL)
        check_all()


def _end_process(event: str) -> None:
    with suppress(Exception):
        sys.stdout.flush()
    text = (
        f"oxccl: a call on a GPU {event}. The process ends here, so that no "
        "optimiser step or checkpoint uses its output. To get an exception instead, set "
        "OXCCL_TORCH_CONTINUE_ON_FAILURE=1\n"
    )
    try:
        os.write(2, text.encode())
    finally:
        # An ordinary exit would release the stream, and then run the program's exit handlers.
        os._exit(1)
