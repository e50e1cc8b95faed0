"""Calls on host memory that progress in the background, and their futures."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol

from torch import Tensor
from torch.futures import Future

from .batch import OpenBatch
from .dynamo import skip_dynamo
from .staging import Staging
from .work import (
    NO_TIMEOUT,
    Work,
    result_future,
    seconds,
    wait_timeout_error,
    wants_flight_recorder,
)

Task = Callable[[], None]


class Pending(Protocol):
    """A `Request`, or an object that acts as one."""

    def peek(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...


class FutureThreads:
    """A group's threads that wait for calls and complete their futures. They start on first use."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._ordered: threading.Thread | None = None
        self._others: list[threading.Thread] = []
        self._is_stopped = False
        self._lock = threading.Lock()

    def in_order(self, task: Task) -> None:
        """For collectives, which complete in order, so that one thread can wait for them all."""
        if threading.current_thread() is self._ordered:
            # A future's callback has made a call, and may wait for that call's future.
            return task()
        with self._lock:
            if not self._is_stopped:
                self._ordered = self._ordered or _start(self._serve)
                return self._tasks.put(task)
        self.unordered(task)

    def unordered(self, task: Task) -> None:
        """For sends and receives, which complete in any order."""
        with self._lock:
            self._others = [*filter(threading.Thread.is_alive, self._others), _start(task)]

    def stop(self) -> None:
        """Lets the ordered thread end after the calls that it has been given."""
        with self._lock:
            self._is_stopped = True
            self._tasks.put(None)

    def join(self) -> None:
        """Joins the threads after the calls have ended. A thread inside PyTorch would crash at
        exit.
        """
        for thread in (self._ordered, *self._others):
            if thread and thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # It holds tensors.


def _start(task: Task) -> threading.Thread:
    thread = threading.Thread(target=task, name="oxccl-futures", daemon=True)
    thread.start()
    return thread


@skip_dynamo
class HostWork(Work):
    """Calls on host memory. `watch` runs a task that waits for them on another thread."""

    def __init__(
        self, requests: Sequence[Pending], staging: Staging, watch: Callable[[Task], None]
    ) -> None:
        super().__init__(staging.results)
        self._requests, self._staging, self._watch = requests, staging, watch
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return self._wait(seconds(timeout))

    def _get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            outcome: Future[list[Tensor]] = Future()
            # C++ treats the value from `set_exception` as a result, and DDP crashes on it. C++ does
            # see the error of a callback that raises.
            self._future = outcome.then(Future.value)
            if self.is_completed():
                self._complete(outcome)
            else:
                self._watch(lambda: self._complete(outcome))
        return self._future

    def _test(self) -> bool:
        # As with Gloo, a send or receive that is only polled has no timeout.
        return all(request.peek() for request in self._requests) and self._wait(None)

    def _wait(self, limit: float | None) -> bool:
        began = time.monotonic()
        for request in self._requests:
            if not request.wait(limit and max(began + limit - time.monotonic(), 0)):
                raise wait_timeout_error(limit)
        self._staging.finish()
        return True

    def _complete(self, outcome: Future[list[Tensor]]) -> None:
        try:
            self._wait(None)
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(self._results)


@skip_dynamo
class Collective(HostWork):
    """Collectives on host memory."""

    if wants_flight_recorder():
        get_future_result = result_future


@skip_dynamo
class Transfer(HostWork):
    """A send or a receive."""

    batch: OpenBatch | None = None
    """Inside the batch a wait returns at once, since the peer's part may come later in its own."""

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return bool(self.batch and self.batch.defers_waits()) or self._wait(seconds(timeout))


@skip_dynamo
class Receive(Transfer):
    """A receive. `source` says where its message came from."""

    def __init__(
        self,
        request: Pending,
        staging: Staging,
        watch: Callable[[Task], None],
        source: Callable[[], int],
    ) -> None:
        super().__init__([request], staging, watch)
        self._source = source

    def _source_rank(self) -> int:
        return self._source()

    source_rank = _source_rank
