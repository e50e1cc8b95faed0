"""The rendezvous of a group's ranks, through PyTorch's store.

The store outlives restarts and `destroy_process_group`, and its keys are reused, so a job id under
a fixed key could belong to a dead job. Instead, each rank takes a ticket number from a counter,
and rank 0 replies under that number, which no rank has had before.

Anyone may read and write the store, so the reply is a token that does not reveal the job's secret.
A rank that cannot start writes the reason to the store, and every rank then fails with that
reason.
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
from .._native import KINDS, Call, HostComm, PublishedId, backend_settings
from .interfaces import address_towards, gloo_interfaces

_TICKETS = "oxccl/tickets"
_FAILURE_LINGER = 10
"""The seconds that rank 0 stays after a failure, so that late ranks learn the reason too."""
_MAX_WAIT = 2_000_000
"""The longest wait in seconds that a store supports, since it counts 32-bit milliseconds."""


def user_timeout() -> float | None:
    """OXCCL_TIMEOUT in seconds, if the user has set it."""
    # An invalid setting also fails `rendezvous`, which tells the other ranks.
    with suppress(StartupError):
        return backend_settings().timeout
    return None


def time_limit(timeout: timedelta) -> float | None:
    """A group's timeout in seconds. OXCCL_TIMEOUT wins, since users cannot edit every program."""
    seconds = user_timeout()
    return limit_of(timeout.total_seconds() if seconds is None else seconds)


def limit_of(seconds: float) -> float | None:
    """None stands for a timeout that is zero, negative, or too long for a store."""
    return seconds if 0 < seconds < _MAX_WAIT else None


def rendezvous(
    store: dist.Store, rank: int, size: int, limit: float | None, one_host: bool = False
) -> HostComm:
    """Forms a job of the ranks that share `store`. With `one_host`, it listens only on loopback."""
    settings = {"TIMEOUT": f"{limit or 0:f}"}
    if rank == 0:
        comm = _run_root(store, size, one_host or size == 1, settings)
    else:
        message = _fetch_token(store, limit)
        try:
            settings |= gloo_interfaces()
            comm = HostComm.join(PublishedId.accept(message, rank, settings), rank, size, settings)
        except Error as error:
            raise _SharedFailure(store, message).share(error) from None
    # No rank may take its next ticket while rank 0 is still replying with this job's id.
    comm.run(Call(KINDS["barrier"]))
    return comm


class _SharedFailure:
    """The keys under which ranks share why a rendezvous failed. They are unique to its token."""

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
        """Counts this rank as failed. Returns the error to raise: the first rank's, if any."""
        # The store is gone if rank 0 hosted it and has died. `error` explains that better.
        with suppress(RuntimeError):
            if (reason := self.reason()) is not None:
                error = StartupError(reason)
            elif isinstance(error, StartupError):
                self._store.set(self._reason_key, str(error))
            self._store.add(self._count_key, 1)
        return error

    def await_ranks(self, size: int) -> None:
        """Keeps rank 0 until all ranks have the reason. They need its replies, and maybe its
        store.
        """
        deadline = time.monotonic() + _FAILURE_LINGER
        with suppress(RuntimeError):
            while self.reason() is not None and time.monotonic() < deadline:
                if self._store.add(self._count_key, 0) >= size:
                    break
                time.sleep(0.01)


def _run_root(store: dist.Store, size: int, one_host: bool, settings: dict[str, str]) -> HostComm:
    try:
        settings = settings | gloo_interfaces()
        published = PublishedId(one_host, None if one_host else address_towards(store), settings)
    except Error as error:
        # No rank can open this token, so each looks up the reason, which is stored first.
        message = b"\0" + os.urandom(16)
        failure = _SharedFailure(store, message)
        failure.share(error)
        with _serve_token(store, size, message, lambda _: None):
            failure.await_ranks(size)
        raise
    with closing(published), _serve_token(store, size, published.message, published.cancel):
        try:
            return HostComm.join(published.job, 0, size, settings)
        except Error as error:
            failure = _SharedFailure(store, published.message)
            first_error = failure.share(error)
            failure.await_ranks(size)
            raise first_error from None


@contextmanager
def _serve_token(
    store: dist.Store, size: int, message: bytes, cancel: Callable[[str], None]
) -> Iterator[None]:
    """Runs a thread that replies to tickets with `message`, and cancels if a rank fails."""
    over, failure = threading.Event(), _SharedFailure(store, message)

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
                cancel(reason)

    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _fetch_token(store: dist.Store, limit: float | None) -> bytes:
    key = f"{_TICKETS}/{store.add(_TICKETS, 1)}"
    try:
        store.wait([key], timedelta(seconds=limit or _MAX_WAIT))
    except RuntimeError as cause:
        raise DeadlineError(f"rank 0 of the group did not join: {cause}") from None
    message = bytes.fromhex(store.get(key).decode())
    store.delete_key(key)
    return message
