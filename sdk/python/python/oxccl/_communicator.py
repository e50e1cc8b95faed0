"""Communicators on the host, and the ways to form a job."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from operator import index

from . import _native
from ._callbacks import callback_queue
from ._calls import Calls, grouped
from ._device import DeviceCommunicator
from ._errors import InvalidArgumentError
from ._lifetime import Closable

Settings = Mapping[str, object] | None


class Request:
    """A call that runs in the background. Do not use its arrays until it has completed.

    Dropping the request does not stop the call, which keeps its arrays alive.
    """

    def __init__(self, request: _native.Request) -> None:
        self._request = request

    def done(self) -> bool:
        """Whether the call has completed. Raises if the call failed."""
        return self._request.test()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the call, and raises if it failed.

        Raises `TimeoutError` after `timeout` seconds. After that error or Ctrl-C, the call keeps
        running.
        """
        if not self._request.wait(timeout):
            raise TimeoutError(f"the call is still going on after {timeout} s")

    def add_done_callback(self, callback: Callable[["Request"], object]) -> None:
        """Calls `callback(request)` when the call succeeds or fails, at once if it already has.

        One thread runs all of the process's callbacks, one at a time. A callback may make calls
        and wait for them. The interpreter does not wait for callbacks when it exits.
        """
        queue = callback_queue()
        if not self._request.notify(lambda: queue.put(lambda: callback(self))):
            callback(self)


class _StartedCalls(Calls[Request]):
    def __init__(self, comm: _native.HostComm) -> None:
        self._comm = comm

    @property
    def rank(self) -> int:
        return self._comm.rank

    def _submit(self, call: _native.Call, views: object, stream: int | None) -> Request:
        return Request(self._comm.start(call, views))


class Communicator(Calls[None], Closable):
    """One rank's handle on a set of ranks that make calls together, in host memory.

    Get a communicator from `init` or `join`. Its calls block until they complete, and let other
    threads run meanwhile. Ctrl-C during a call aborts the communicator.
    """

    _comm: _native.HostComm

    def __init__(self, comm: _native.HostComm) -> None:
        self._comm = comm
        self._started = _StartedCalls(comm)

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._comm.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._comm.size

    @property
    def timeout(self) -> float | None:
        """The seconds that a call may go without progress, or None if there is no limit.

        Setting it overrides `OXCCL_TIMEOUT` on this rank, for this communicator and for those that
        are later created from it. 0 is the same as None.
        """
        return self._comm.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._comm.timeout = seconds

    @property
    def start(self) -> Calls[Request]:
        """The non-blocking forms of the calls: `request = world.start.all_reduce(data)`."""
        return self._started

    def group(self) -> AbstractContextManager[Calls[None]]:
        """Collects calls that run together at the end of a `with` block, unless it raises.

        Sends and receives that would deadlock one at a time are safe in a group.
        """
        return grouped(self, lambda calls, _: self._comm.run_group(calls))

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Creates a communicator for each `color`. This is a collective call.

        The new ranks are ordered by `key`, and then by their rank here. A rank whose `color` is
        None gets None.
        """
        comm = self._comm.split(None if color is None else _non_negative("color", color), key)
        return None if comm is None else Communicator(comm)

    def duplicate(self) -> "Communicator":
        """Creates a communicator of the same ranks. Every rank calls this, and none waits."""
        return Communicator(self._comm.duplicate())

    def subset(self, ranks: Iterable[int]) -> "Communicator":
        """Creates a communicator of `ranks`, in that order. Only they call this, and none waits."""
        return Communicator(self._comm.subset([_non_negative("a rank", rank) for rank in ranks]))

    def shrink(self, excluded: Iterable[int] = ()) -> "Communicator":
        """Creates a communicator of the surviving ranks, each of which calls this.

        Dead ranks and the `excluded` ranks are left out. It works after a failure too.
        """
        return Communicator(self._comm.shrink([_non_negative("a rank", rank) for rank in excluded]))

    def on_device(self, number: int, vendor: str = "cuda") -> DeviceCommunicator:
        """Creates a communicator of the same ranks for GPU arrays. This is a collective call.

        `vendor` is "cuda" or "rocm", and `number` is this rank's device number for that vendor.
        """
        comm = self._comm.on_device(vendor, _non_negative("the device", number))
        return DeviceCommunicator(comm, self.rank, self.size, (vendor, number, None))

    def __repr__(self) -> str:
        return f"<oxccl.Communicator: rank {self.rank} of {self.size}>"

    def _submit(self, call: _native.Call, views: object, stream: int | None) -> None:
        self._comm.run(call)


def init(settings: Settings = None) -> Communicator:
    """Joins the job that started this process. Without a launcher, the job has one rank.

    `settings` override the environment, and are named without `OXCCL_`: `{"TIMEOUT": 30}`.
    """
    return Communicator(_native.HostComm.init(_as_strings(settings)))


def create_job(*, one_host: bool = False, settings: Settings = None) -> bytes:
    """Starts a rendezvous server in this process, and returns the id with which ranks `join`.

    The id holds the job's secret. With `one_host`, the job listens only on loopback.
    """
    return _native.create_job(one_host, _as_strings(settings))


def join(job: bytes, rank: int, size: int, settings: Settings = None) -> Communicator:
    """Joins a job from `create_job`, and returns when all `size` ranks have joined."""
    rank, size = _non_negative("the rank", rank), _non_negative("the size", size)
    return Communicator(_native.HostComm.join(job, rank, size, _as_strings(settings)))


def shared_memory(size: int) -> memoryview:
    """Allocates `size` zeroed bytes that peers on the same host read and write without a copy.

    View them as an array: `numpy.frombuffer(oxccl.shared_memory(4096), "float32")`. Each
    allocation holds a file descriptor, so make a few large ones and reuse them.
    """
    return memoryview(_native.SharedMemory(_non_negative("the size", size, bits=63)))


def _non_negative(name: str, number: int, bits: int = 32) -> int:
    if not 0 <= index(number) < 1 << bits:
        raise InvalidArgumentError(f"{name} is {number}, and must be 0 to {(1 << bits) - 1}")
    return number


def _as_strings(settings: Settings) -> dict[str, str]:
    def text(value: object) -> str:
        return str(int(value) if isinstance(value, bool) else "" if value is None else value)

    return {name: text(value) for name, value in (settings or {}).items()}
