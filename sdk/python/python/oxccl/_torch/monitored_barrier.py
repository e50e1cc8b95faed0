"""Gloo's `monitored_barrier`: every rank reports to rank 0, which names those that did not.

Programs and PyTorch's tests match on the first words of Gloo's errors, so these errors share them.
"""

import time
from array import array
from contextlib import suppress

from .._errors import DeadlineError, Error
from .._native import KINDS, TYPES, Call, HostComm, Request

_NOBODY = -1
"""The verdict if no rank was late. Otherwise the verdict is the first late rank."""


class MonitoredBarrier:
    """A group's monitored barriers.

    They have a communicator of their own, so that they work while the group's calls are stuck, and
    so that a missed barrier does not fail the group.
    """

    def __init__(self, comm: HostComm) -> None:
        self.comm, self._count, self._has_failed = comm, 0, False
        # The waits have their own limits. A timeout would fail the communicator for good.
        comm.timeout = None

    def run(self, limit: float | None, group_limit: float | None, names_all: bool) -> None:
        """Rank 0 waits for `limit` seconds. It may itself be as late as `group_limit`."""
        self._count += 1
        try:
            if self.comm.rank == 0:
                self._collect(limit, names_all)
            else:
                self._report(None if limit is None or group_limit is None else limit + group_limit)
        except BaseException:
            self._has_failed = True
            raise

    def begin_closing(self) -> None:
        # Messages to and from a rank that missed a barrier would keep the communicator open.
        if self._has_failed:
            self.comm.abort()
        self.comm.begin_closing()

    def _collect(self, limit: float | None, names_all: bool) -> None:
        if limit == 0:
            raise DeadlineError("Rank 0 timed out in monitoredBarrier, whose timeout is zero")
        began, others = time.monotonic(), range(1, self.comm.size)

        def arrives(request: Request) -> bool:
            return request.wait(limit and max(began + limit - time.monotonic(), 0))

        try:
            reports = {rank: self._start("recv", rank, array("q", [0])) for rank in others}
            late = [rank for rank, report in reports.items() if not arrives(report)]
        except Error as cause:
            text = f"Rank {cause.rank} failed to pass monitoredBarrier: {cause}"
            raise _with_rank(type(cause)(text), cause.rank) from None

        # Late ranks get the verdict too, so that they fail when they do arrive.
        verdict = array("q", [late[0] if late else _NOBODY])
        sends = {rank: self._start("send", rank, verdict) for rank in others}
        for rank in set(others) - set(late):
            # The rank has reported. If it has died since, the group's next call says so.
            with suppress(Error):
                sends[rank].wait(limit)
        if late:
            who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {late[0]}"
            error = DeadlineError(f"{who} failed to pass monitoredBarrier within {limit:g} s")
            raise _with_rank(error, late[0])

    def _report(self, limit: float | None) -> None:
        verdict = array("q", [0])
        failed = (
            f"Rank {self.comm.rank} successfully reached monitoredBarrier, but received errors "
            "while waiting for send/recv from rank 0"
        )
        try:
            self._start("send", 0, array("q", [0]))
            has_verdict = self._start("recv", 0, verdict).wait(limit)
        except Error as cause:
            raise _with_rank(type(cause)(f"{failed}: {cause}"), cause.rank) from None
        if (late := verdict[0] if has_verdict else 0) != _NOBODY:
            raise _with_rank(DeadlineError(f"{failed}: rank {late} did not arrive in time"), late)

    def _start(self, kind: str, peer: int, word: "array[int]") -> Request:
        buffer = word.buffer_info()
        buffers = (*buffer, 0, 0) if kind == "send" else (0, 0, *buffer)
        call = Call(KINDS[kind], TYPES["int64"], *buffers, peer=peer, tag=self._count)
        return self.comm.start(call, word)


def _with_rank(error: Error, rank: int | None) -> Error:
    error.rank = rank
    return error
