"""A group's communicators and threads, and the order in which groups close."""

import atexit
import sys
from collections import deque
from contextlib import ExitStack

from .._native import HostComm
from .any_source import AnySourceMatcher
from .device import GpuComm
from .host import FutureThreads
from .monitored_barrier import MonitoredBarrier
from .watchdog import check_all, prepare_aborts_at_exit
from .work import Work

_OPEN: list["GroupResources"] = []
"""The groups that have neither been aborted nor finished closing."""


class GroupResources:
    """What one rank holds for one group. `destroy_process_group` closes a group that `is_tracked`.

    The default group has a `parent`, from which `jobs` takes the communicators of other groups.
    """

    def __init__(self, comm: HostComm, parent: HostComm | None, is_tracked: bool) -> None:
        self.comm, self.parent, self._is_tracked = comm, parent, is_tracked
        self.recent: deque[Work] = deque(maxlen=256)
        """Keeps alive works that only PyTorch's C++ holds, which cannot wait for a freed work."""
        self._gpu: GpuComm | None = None
        self._pairs: dict[int, HostComm] = {}
        """By peer, the two-rank communicators from which those in `_pair_gpus` are made."""
        self._pair_gpus: dict[int, GpuComm] = {}
        """By peer, the communicators for sends and receives that are not in a batch."""
        self._monitored_barrier: MonitoredBarrier | None = None
        self._future_threads = FutureThreads()
        self._matcher = AnySourceMatcher(comm)
        self._is_stopped = False
        _retire_closed()
        _OPEN.append(self)

    def _gpus(self) -> list[GpuComm]:
        """The GPU communicators, in an order on which the ranks of each agree."""
        pairs = [self._pair_gpus[peer] for peer in sorted(self._pair_gpus)]
        return [self._gpu, *pairs] if self._gpu else pairs

    def _abort_calls(self) -> None:
        for gpu in self._gpus():
            gpu.abort()
        for comm in (self.comm, *self._pairs.values()):
            comm.abort()

    def abort(self) -> None:
        """Fails the group's calls.

        The communicators stay open until `close`, or until the group is dropped, so that the
        program can still shrink the group or make another.
        """
        self._abort_calls()
        if self._monitored_barrier:
            self._monitored_barrier.comm.abort()
        self._stop()
        self._retire()

    def close(self) -> None:
        """Closes the group, in the background if it has unfinished calls and is not the last.

        `destroy_process_group` closes one group after another. If each waited here, a peer that
        waits for this rank in a later group would never hear that it has left.
        """
        is_busy = self.begin_closing()
        tracked = [group for group in _OPEN if group._is_tracked]
        if self._is_tracked and all(group._is_stopped for group in tracked):
            _finish_all([*tracked, self])
        elif not (self._is_tracked and is_busy):
            self._finish_closing()
        else:
            self._close_gpus()
        _retire_closed()

    def begin_closing(self) -> bool:
        """Leaves the group without waiting. Returns whether calls on the host are unfinished."""
        self._stop()
        if self._monitored_barrier:
            self._monitored_barrier.begin_closing()
        for comm in filter(None, (self.parent, *self._pairs.values())):
            comm.begin_closing()
        return self.comm.begin_closing()

    def _finish_closing(self) -> None:
        monitor = self._monitored_barrier.comm if self._monitored_barrier else None
        try:
            self._retire()
        finally:
            for comm in filter(None, (self.comm, self.parent, monitor, *self._pairs.values())):
                comm.close()

    def _stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self._matcher.close()
            self._future_threads.stop()
            self.recent.clear()

    def _retire(self) -> None:
        """Waits for the GPU and for the threads, after the calls have been ended or left to end."""
        if self not in _OPEN:
            return
        _OPEN.remove(self)
        try:
            self._close_gpus()
        finally:
            self._future_threads.join()

    def _close_gpus(self) -> None:
        """Closes them all, even if one raises."""
        with ExitStack() as closing:
            for gpu in reversed(self._gpus()):
                closing.callback(gpu.close)


def _finish_all(groups: list[GroupResources]) -> None:
    for group in reversed(groups):
        group._finish_closing()


def _retire_closed() -> None:
    """Frees the groups that have finished closing in the background."""
    _finish_all([group for group in _OPEN if group._is_stopped and group.comm.is_closed()])


@atexit.register
def _end_all() -> None:
    """After an uncaught exception, calls in flight may never be matched, so they are aborted."""
    check_all()
    if hasattr(sys, "last_value"):
        prepare_aborts_at_exit()
        for group in _OPEN[::-1]:
            group.abort()
    # Leave every group before waiting for any, as `close` explains.
    for group in _OPEN.copy():
        group.begin_closing()
    _finish_all(_OPEN.copy())
