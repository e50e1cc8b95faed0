"""Receives from any rank: a probe finds a sender, and an ordinary receive takes its message."""

import threading
import time
from collections.abc import Callable

from .._errors import AbortedError, DeadlineError, Error, InvalidArgumentError
from .._native import Ranks, Request


class OpenReceive:
    """Stands for a request while the sender is unknown. `post` starts the receive from a rank."""

    def __init__(self, matcher: "Matcher", tag: int, post: Callable[[int], Request]) -> None:
        self.tag = tag
        self._matcher, self._post = matcher, post
        self._settled = threading.Event()
        self._outcome: tuple[int, Request] | Error = InvalidArgumentError(
            "a receive from any rank has no source until it is over"
        )

    def match(self, source: int) -> None:
        self._outcome = source, self._post(source)
        self._settled.set()

    def fail(self, error: Error) -> None:
        self._outcome = error
        self._settled.set()

    def source(self) -> int:
        return self._matched()[0]

    def test(self) -> bool:
        return self._settled.is_set() and self._matched()[1].test()

    def wait(self, timeout: float | None = None) -> bool:
        began, limit = time.monotonic(), self._matcher.limit
        if timeout is not None and (limit is None or timeout < limit):
            if not self._settled.wait(timeout):
                return False
        elif not self._settled.wait(limit):
            late = DeadlineError(f"no rank sent a message with tag {self.tag} within {limit:g} s")
            self._matcher.withdraw(self, late)
        return self._matched()[1].wait(timeout and max(began + timeout - time.monotonic(), 0))

    def _matched(self) -> tuple[int, Request]:
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome


class Matcher:
    """Finds senders for a group's open receives, oldest first, whether or not anyone waits."""

    def __init__(self, ranks: Ranks, limit: float | None) -> None:
        self.limit = limit
        """The seconds for which a caller waits for a sender."""
        self.lock = threading.Lock()
        """Held to start any receive, lest it take the message that a probe has just found."""
        self._ranks = ranks
        self._open: list[OpenReceive] = []
        self._is_polling = False
        self._last_source = -1

    def receive(self, tag: int, post: Callable[[int], Request]) -> OpenReceive:
        receive = OpenReceive(self, tag, post)
        with self.lock:
            self._open.append(receive)
            self._match()
            if self._open and not self._is_polling:
                self._is_polling = True
                threading.Thread(target=self._poll, name="oxccl-any-source", daemon=True).start()
        return receive

    def withdraw(self, receive: OpenReceive, error: Error) -> None:
        """Fails a receive, unless it has found its sender."""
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
                senders = [] if receive.tag in silent_tags else self._ranks.probe(receive.tag)
                if not senders:
                    silent_tags.add(receive.tag)
                    continue
                # Senders take turns, so that a busy one cannot starve the rest.
                later = (sender for sender in senders if sender > self._last_source)
                self._last_source = next(later, senders[0])
                receive.match(self._last_source)
            except Error as error:
                receive.fail(error)
            self._open.remove(receive)
