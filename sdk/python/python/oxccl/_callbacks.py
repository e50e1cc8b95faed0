"""The thread that runs requests' callbacks, so that a slow callback delays no call's result."""

import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

Callback = Callable[[], object]

# Keyed by process id, since a forked child does not inherit the thread.
_queues: dict[int, SimpleQueue[Callback]] = {}


def callback_queue() -> SimpleQueue[Callback]:
    """The queue of callbacks to run. Its thread starts on first use."""
    new: SimpleQueue[Callback] = SimpleQueue()
    queue = _queues.setdefault(os.getpid(), new)
    if queue is new:
        threading.Thread(target=_serve, args=(queue,), name="oxccl-callbacks", daemon=True).start()
    return queue


def _serve(queue: SimpleQueue[Callback]) -> None:
    while True:
        try:
            queue.get()()
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
