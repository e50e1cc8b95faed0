"""How a group's ranks meet through PyTorch's store.

The store outlives restarts and `destroy_process_group`, and its keys come up again, so a job's id
under a fixed key could be a dead job's. Instead each rank draws a ticket from a counter, and rank 0
answers under the ticket's number, which no rank has had before.

Anyone may read and write the store, so the answer is an invitation, which holds no secret in the
clear. A rank that cannot start says why in the store, and then every rank fails with that reason.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from .._errors import DeadlineError, Error, StartupError
from .._native import KINDS, Call, Invitation, Ranks, backend_settings

_TICKETS = "oxccl/tickets"
_LAST_CALL = 10
"""The seconds for which rank 0 stays after a failure, so that late ranks hear the reason too."""
_FOR_EVER = 2_000_000
"""The seconds that a store's wait can count, in milliseconds of 32 bits."""


def time_limit(timeout: timedelta) -> float | None:
    """A group's timeout in seconds. Errors tell the user to raise OXCCL_TIMEOUT, so that wins."""
    limit = None
    # A bad setting fails `meet` too, which tells the other ranks.
    with suppress(StartupError):
        limit = backend_settings().timeout
    if limit is None:
        limit = timeout.total_seconds()
    return limit if 0 < limit < _FOR_EVER else None


def meet(store: dist.Store, rank: int, size: int, limit: float | None) -> Ranks:
    """Forms a job of the ranks that share `store`."""
    settings = {"TIMEOUT": f"{limit or 0:f}"}
    if rank == 0:
        ranks = _host(store, size, settings)
    else:
        message = _ask(store, limit)
        try:
            ranks = Ranks.join(Invitation.accept(message, rank, settings), rank, size, settings)
        except Error as error:
            raise _Failure(store, message).share(error) from None
    # No rank may draw its next ticket while rank 0 still answers with this job's id.
    ranks.run(Call(KINDS["barrier"]))
    return ranks


class _Failure:
    """Where ranks share why a meeting failed. No other invitation's message leads to these keys."""

    def __init__(self, store: dist.Store, message: bytes) -> None:
        self._store = store
        self._reason_key = f"oxccl/failures/{hashlib.sha256(message).hexdigest()}"
        self._count_key = f"{self._reason_key}/ranks"

    def reason(self) -> str | None:
        if not self._store.check([self._reason_key]):
            return None
        text: str = self._store.get(self._reason_key)[:1000].decode(errors="replace")
        return "".join(filter(str.isprintable, text))

    def share(self, error: Error) -> Error:
        """Counts this rank as failed, and gives the error to raise: the first rank's, if any."""
        # The store is gone if rank 0 held it and has died, which `error` tells better.
        with suppress(RuntimeError):
            if (reason := self.reason()) is not None:
                error = StartupError(reason)
            elif isinstance(error, StartupError):
                self._store.set(self._reason_key, str(error))
            self._store.add(self._count_key, 1)
        return error

    def await_ranks(self, size: int) -> None:
        """Keeps rank 0 until all have the reason: they need its answers, and perhaps its store."""
        deadline = time.monotonic() + _LAST_CALL
        with suppress(RuntimeError):
            while self.reason() is not None and time.monotonic() < deadline:
                if self._store.add(self._count_key, 0) >= size:
                    break
                time.sleep(0.01)


def _host(store: dist.Store, size: int, settings: dict[str, str]) -> Ranks:
    world_size = dist.get_world_size() if dist.is_initialized() else size
    one_host = size == 1 or os.getenv("LOCAL_WORLD_SIZE") == str(world_size)
    try:
        invitation = Invitation(one_host, settings)
    except Error as error:
        # No rank can accept this message, so each looks up the reason, which is stored first.
        message = b"\0" + os.urandom(16)
        failure = _Failure(store, message)
        failure.share(error)
        with _answering(store, size, message, lambda _: None):
            failure.await_ranks(size)
        raise
    with closing(invitation), _answering(store, size, invitation.message, invitation.call_off):
        try:
            return Ranks.join(invitation.job, 0, size, settings)
        except Error as error:
            failure = _Failure(store, invitation.message)
            first_error = failure.share(error)
            failure.await_ranks(size)
            raise first_error from None


@contextmanager
def _answering(
    store: dist.Store, size: int, message: bytes, call_off: Callable[[str], None]
) -> Iterator[None]:
    """Has a thread answer tickets with `message`, and call the meeting off if a rank fails."""
    over, failure = threading.Event(), _Failure(store, message)

    def answer() -> None:
        answered, pause, reason = 0, 0.001, None
        while True:
            drawn = store.add(_TICKETS, 0)
            for ticket in range(max(answered, drawn - (size - 1)), drawn):
                store.set(f"{_TICKETS}/{ticket + 1}", message.hex())
            answered, pause = drawn, min(pause * 1.2, 0.05)
            if over.wait(pause):
                return
            if reason is None and (reason := failure.reason()) is not None:
                call_off(reason)

    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _ask(store: dist.Store, limit: float | None) -> bytes:
    key = f"{_TICKETS}/{store.add(_TICKETS, 1)}"
    try:
        store.wait([key], timedelta(seconds=limit or _FOR_EVER))
    except RuntimeError as cause:
        raise DeadlineError(f"rank 0 of the group did not come: {cause}") from None
    message = bytes.fromhex(store.get(key).decode())
    store.delete_key(key)
    return message
