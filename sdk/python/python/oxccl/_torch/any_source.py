"""Receives from any rank: a probe finds a sender, and an ordinary receive takes its message."""

import threading
import time
from collections.abc import Callable

from .._errors import AbortedError, DeadlineError, Error, InvalidArgumentError
from .._native import HostComm, Request


class AnySourceReceive:
    """A request whose sender is not known yet. `post` starts the receive from a given rank."""

    def __init__(
        self, matcher: "AnySourceMatcher", tag: int, post: Callable[[int], Request]
    ) -> None:
        self.tag = tag
        self._matcher, self._post = matcher, post
        self._resolved = threading.Event()
        self._outcome: tuple[int, Request] | Error = InvalidArgumentError(
            "a receive from any rank has no source until it has completed"
        )

    def match(self, source: int) -> None:
        self._outcome = source, self._post(source)
        self._resolved.set()

    def fail(self, error: Error) -> None:
        self._outcome = error
        self._resolved.set()

    def source(self) -> int:
        return self._matched()[0]

    def peek(self) -> bool:
        return self._resolved.is_set() and self._matched()[1].peek()

    def wait(self, timeout: float | None = None) -> bool:
        began, limit = time.monotonic(), self._matcher.limit
        if timeout is not None and (limit is None or timeout < limit):
            if not self._resolved.wait(timeout):
                return False
        elif not self._resolved.wait(limit):
            late = DeadlineError(f"no rank sent a message with tag {self.tag} within {limit:g} s")
            self._matcher.withdraw(self, late)
        return self._matched()[1].wait(timeout and max(began + timeout - time.monotonic(), 0))

    def _matched(self) -> tuple[int, Request]:
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome


class AnySourceMatcher:
    """Matches a group's any-source receives to senders, oldest first, even if nobody waits."""

    def __init__(self, comm: HostComm) -> None:
        self.limit = comm.timeout
        """How long a caller waits for a sender, in seconds."""
        self.lock = threading.Lock()
        """Held while starting any receive, so that it cannot take a message that a probe found."""
        self._comm = comm
        self._open: list[AnySourceReceive] = []
        self._is_polling = False
        self._last_source = -1

    def receive(self, tag: int, post: Callable[[int], Request]) -> AnySourceReceive:
        receive = AnySourceReceive(self, tag, post)
        with self.lock:
            self._open.append(receive)
            self._match()
            if self._open and not self._is_polling:
                self._is_polling = True
                threading.Thread(target=self._poll, name="oxccl-any-source", daemon=True).start()
        return receive

    def withdraw(self, receive: AnySourceReceive, error: Error) -> None:
        """Fails a receive, unless it has been matched."""
        with self.lock:
            if receive in self._open:
                self._open.remove(receive)
                receive.fail(error)

    def close(self) -> None:
        for receive in self._open.copy():
            self.withdraw(receive, AbortedError("the group ended during a receive from any rank"))

    def _poll(self) -> None:
        pause = 20e-6
        while True:
            time.sleep(pause)
            pause = min(pause * 1.125, 0.005)
            with self.lock:
                self._match()
                if not self._open:
                    self._is_polling = False
                    return

    def _match(self) -> None:
        silent_tags: set[int] = set()
        for receive in self._open.copy():
            try:
                senders = [] if receive.tag in silent_tags else self._comm.probe(receive.tag)
                if not senders:
                    silent_tags.add(receive.tag)
                    continue
                # Go round-robin, so that a busy sender cannot starve the others.
                later = (sender for sender in senders if sender > self._last_source)
                self._last_source = next(later, senders[0])
                receive.match(self._last_source)
            except Error as error:
                receive.fail(error)
            self._open.remove(receive)
