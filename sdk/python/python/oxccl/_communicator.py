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
    """A call that goes on in the background. Leave its arrays alone until it is over.

    Dropping the request does not stop the call, which keeps its arrays alive.
    """

    def __init__(self, request: _native.Request) -> None:
        self._request = request

    def done(self) -> bool:
        """Whether the call is over. It raises if the call failed."""
        return self._request.test()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the call, and raises if it failed.

        After `timeout` seconds it raises `TimeoutError`. Then, or after Ctrl-C, the call goes on.
        """
        if not self._request.wait(timeout):
            raise TimeoutError(f"the call is still going on after {timeout} s")

    def add_done_callback(self, callback: Callable[["Request"], object]) -> None:
        """Calls `callback(request)` once the call is over, well or not: at once, if that is known.

        Otherwise one thread runs it, as it does all callbacks in the process, one at a time. A
        callback may make calls and wait for them. The interpreter's exit does not wait for it.
        """
        queue = callback_queue()
        if not self._request.notify(lambda: queue.put(lambda: callback(self))):
            callback(self)


class _Started(Calls[Request]):
    def __init__(self, ranks: _native.Ranks) -> None:
        self._ranks = ranks

    @property
    def rank(self) -> int:
        return self._ranks.rank

    def _make(self, call: _native.Call, views: object, stream: int | None) -> Request:
        return Request(self._ranks.start(call, views))


class Communicator(Calls[None], Closable):
    """One rank's part in a set of ranks that make calls together, on the host's memory.

    Its calls return when they are over, and let other threads run meanwhile. Ctrl-C during one
    aborts the communicator. Get one from `init` or `join`.
    """

    _ranks: _native.Ranks

    def __init__(self, ranks: _native.Ranks) -> None:
        self._ranks = ranks
        self._started = _Started(ranks)

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._ranks.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._ranks.size

    @property
    def timeout(self) -> float | None:
        """The seconds that a call may go without progress, if there is a limit.

        Setting it replaces `OXCCL_TIMEOUT` on this rank, for this communicator and for those that
        are made from it later. 0 is the same as `None`.
        """
        return self._ranks.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._ranks.timeout = seconds

    @property
    def start(self) -> Calls[Request]:
        """The same calls, which return at once: `request = world.start.all_reduce(data)`."""
        return self._started

    def group(self) -> AbstractContextManager[Calls[None]]:
        """Gives calls that are made together at the end of a `with` block, unless that raises.

        Sends and receives that would deadlock one at a time are safe in a group.
        """
        return grouped(self, lambda calls, _: self._ranks.run_group(calls))

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """A collective that makes a communicator for each `color`, or None for a rank with none.

        Its ranks are in order of `key`, and then of their ranks here.
        """
        ranks = self._ranks.split(None if color is None else _natural("color", color), key)
        return None if ranks is None else Communicator(ranks)

    def duplicate(self) -> "Communicator":
        """Makes another communicator of the same ranks. Each calls this, and none waits."""
        return Communicator(self._ranks.duplicate())

    def subset(self, ranks: Iterable[int]) -> "Communicator":
        """Makes a communicator of `ranks`, in that order. Only they call this, and none waits."""
        return Communicator(self._ranks.subset([_natural("a rank", rank) for rank in ranks]))

    def shrink(self, excluded: Iterable[int] = ()) -> "Communicator":
        """Makes a communicator of the ranks that carry on, each of which calls this.

        They leave out the dead and the `excluded`. It works after a failure too.
        """
        return Communicator(self._ranks.shrink([_natural("a rank", rank) for rank in excluded]))

    def on_device(self, number: int, vendor: str = "cuda") -> DeviceCommunicator:
        """A collective that makes a communicator of the same ranks, for arrays on a GPU.

        `vendor` is "cuda" or "rocm", and `number` is this rank's device as the vendor counts.
        """
        ranks = self._ranks.on_device(vendor, _natural("the device", number))
        return DeviceCommunicator(ranks, self.rank, self.size, (vendor, number, None))

    def __repr__(self) -> str:
        return f"<oxccl.Communicator: rank {self.rank} of {self.size}>"

    def _make(self, call: _native.Call, views: object, stream: int | None) -> None:
        self._ranks.run(call)


def init(settings: Settings = None) -> Communicator:
    """Joins the job that started this process. With no launcher, that is this rank alone.

    `settings` override the environment's, and are named without `OXCCL_`: `{"TIMEOUT": 30}`.
    """
    return Communicator(_native.Ranks.init(_texts(settings)))


def create_job(*, one_host: bool = False, settings: Settings = None) -> bytes:
    """Opens a rendezvous server in this process, and gives the id with which ranks `join`.

    The id holds the job's secret. With `one_host`, nothing listens beyond the loopback interface.
    """
    return _native.create_job(one_host, _texts(settings))


def join(job: bytes, rank: int, size: int, settings: Settings = None) -> Communicator:
    """Joins a job from `create_job`, and returns when all `size` ranks have."""
    rank, size = _natural("the rank", rank), _natural("the size", size)
    return Communicator(_native.Ranks.join(job, rank, size, _texts(settings)))


def shared_memory(size: int) -> memoryview:
    """`size` zeroed bytes that peers on the host read where they lie, with no copy.

    View them as an array: `numpy.frombuffer(oxccl.shared_memory(4096), "float32")`. Each holds a
    file descriptor, so make a few large ones and keep them.
    """
    return memoryview(_native.SharedMemory(_natural("the size", size, bits=63)))


def _natural(name: str, number: int, bits: int = 32) -> int:
    if not 0 <= index(number) < 1 << bits:
        raise InvalidArgumentError(f"{name} is {number}, and must be 0 to {(1 << bits) - 1}")
    return number


def _texts(settings: Settings) -> dict[str, str]:
    def text(value: object) -> str:
        return str(int(value) if isinstance(value, bool) else "" if value is None else value)

    return {name: text(value) for name, value in (settings or {}).items()}
