"""The extension module, which is private to the package: its calls trust raw addresses.

Whatever waits does so without the GIL, and runs signal handlers meanwhile. If one raises, as that
of Ctrl-C does, the exception comes out of the call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Final, final

VERSION: Final[str]

KINDS: Final[dict[str, int]]
"""all_reduce, reduce, broadcast, all_gather, reduce_scatter, gather, scatter, all_to_all, the last
five with _v too, barrier, send and recv."""

TYPES: Final[dict[str, int]]
"""int8 to int64, uint8 to uint64, float16 to float64, bfloat16, float8_e4m3fn and float8_e5m2."""

OPS: Final[dict[str, int]]
"""sum, product, max, min, average, scaled_sum, and, or and xor."""

@final
class Call:
    """What to do, on the host or on a device. It can be made any number of times.

    Buffers are addresses, with their lengths in elements. One that a rank ignores may be 0, 0:
    `send` has only an input, and `recv` only an output. A call is in place if its buffers are the
    same, or the smaller is this rank's block of the larger.

    `peer` is the root, or the other rank of a transfer. `counts` are those of an uneven call's
    blocks; `all_to_all_v` has them for its input, and `output_counts` too. `factor` is that of a
    scaled sum: the bytes of one element.
    """

    def __new__(
        cls,
        kind: int,
        data_type: int = 1,
        input: int = 0,
        input_len: int = 0,
        output: int = 0,
        output_len: int = 0,
        op: int = 0,
        peer: int = 0,
        tag: int = 0,
        counts: Sequence[int] | None = None,
        output_counts: Sequence[int] | None = None,
        factor: bytes | None = None,
    ) -> Call: ...

@final
class Request:
    """A call on the host that progresses in the background. Any threads may use it at once."""

    def test(self) -> bool:
        """Whether the call is over. It raises if the call failed."""

    def notify(self, callback: Callable[[], object]) -> bool:
        """Has a thread of oxccl's call `callback`, which must not wait, once the call is over.

        It returns False, and does nothing, if the call is known to be over already.
        """

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the call, and raises if it failed.

        It is false if `timeout` seconds passed first. Then, or after Ctrl-C, the call goes on.
        """

@final
class Ranks:
    """A communicator on the host. Those still open are closed when the interpreter exits.

    `settings` override the environment's, and are named without `OXCCL_`: `{"TIMEOUT": "30"}`.
    """

    @staticmethod
    def init(settings: Mapping[str, str]) -> Ranks: ...
    @staticmethod
    def join(job: bytes, rank: int, size: int, settings: Mapping[str, str]) -> Ranks: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def timeout(self) -> float | None: ...
    @timeout.setter
    def timeout(self, seconds: float | None) -> None: ...
    def run(self, call: Call) -> None:
        """Makes a call and waits for it. Ctrl-C aborts the communicator."""

    def run_group(self, calls: Sequence[Call]) -> None:
        """As `run`, for calls that progress together."""

    def start(self, call: Call, keep: object) -> Request:
        """Starts a call. `keep` lives until that is over, even if the request is dropped."""

    def probe(self, tag: int) -> list[int]:
        """The ranks from which a message with this tag waits for a receive. It does not wait.

        It raises if there are none and a rank has died.
        """

    def split(self, color: int | None, key: int) -> Ranks | None: ...
    def duplicate(self) -> Ranks: ...
    def subset(self, ranks: Sequence[int]) -> Ranks: ...
    def shrink(self, excluded: Sequence[int]) -> Ranks: ...
    def on_device(self, vendor: str, number: int) -> DeviceRanks:
        """A collective that makes a communicator on a device of "cuda" or "rocm"."""

    def failure(self) -> Exception | None: ...
    def abort(self) -> None: ...
    def close(self) -> None:
        """Waits for background calls, and until peers have what was sent.

        It aborts if a receive is unfinished, or another thread is in a blocking call. Closing twice
        does nothing. Later calls raise `InvalidArgumentError`, which is also the `failure`.
        """

@final
class DeviceRanks:
    """A communicator on a device."""

    def enqueue(self, calls: Sequence[tuple[int, Call]]) -> None:
        """Puts each call on its stream, as a group. Its memory must last until the stream is past.

        It waits while a stream's queue is full, and then runs no signal handlers.
        """

    def synchronize(self) -> None:
        """Waits for the calls, and raises if any failed. Ctrl-C aborts the communicator."""

    def synchronize_unasked(self) -> None:
        """As `synchronize`, but a failure stays unacknowledged."""

    def release_and_wait(self) -> Exception | None:
        """Waits for the calls, releasing any that fail, and gives an unacknowledged failure."""

    def passes_calls_within(self, seconds: int) -> bool:
        """Whether the device gets past the calls that have been enqueued in that time."""

    def report(self) -> None:
        """As `synchronize`, unless its failure has been raised, or this rank has ended it."""

    def unacknowledged_failure(self) -> Exception | None:
        """The failure that has cut a call short, until the communicator is aborted or closed."""

    def deliver_failure(self) -> None:
        """Waits, a second at most, until peers have been told of this rank's failure."""

    def failure(self) -> Exception | None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

@final
class View:
    """An array's memory, which stays allocated while this lives, unless its storage is resized.

    The array must be contiguous, and on the host or else on the device of `stream`: a vendor, a
    device's number and a handle. `name` is the subject of any error's sentence.
    """

    def __new__(
        cls, array: object, name: str, writes: bool, stream: tuple[str, int, int] | None = None
    ) -> View: ...
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> str:
        """A name in `TYPES`, or bool, complex64 or complex128."""

    @property
    def data_type(self) -> int:
        """The type that stands for `dtype` in a call."""

    @property
    def parts(self) -> int:
        """How many of `data_type` make one of `dtype`."""

    @property
    def len(self) -> int:
        """How many of `data_type` it has."""

@final
class SharedMemory:
    """Zeroed bytes that peers on the host read with no copy."""

    def __new__(cls, size: int) -> SharedMemory: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Invitation:
    """A rendezvous server, and a message that leads the right ranks to it and is safe to publish.

    With a job key, the message holds the job's id sealed. With none, it names a socket that gives
    the id to this user's processes on this host, and `one_host` is implied.
    """

    def __new__(cls, one_host: bool, settings: Mapping[str, str]) -> Invitation: ...
    @staticmethod
    def accept(message: bytes, rank: int, settings: Mapping[str, str]) -> bytes:
        """The id that a message stands for. It raises `StartupError` if this rank cannot get it."""

    @property
    def job(self) -> bytes: ...
    @property
    def message(self) -> bytes: ...
    def call_off(self, why: str) -> None:
        """Fails the ranks that wait at the rendezvous server."""

    def close(self) -> None:
        """Stops giving out the id."""

@final
class BackendSettings:
    """The settings on which the PyTorch backend acts by itself."""

    @property
    def timeout(self) -> float | None:
        """`TIMEOUT` in seconds: 0 for no limit, and None if no source sets it."""

    @property
    def torch_continue_on_failure(self) -> bool: ...

def backend_settings() -> BackendSettings:
    """Reads the environment and the settings files. A bad value raises `StartupError`."""

def create_job(one_host: bool, settings: Mapping[str, str]) -> bytes:
    """Opens a rendezvous server in this process, and gives its id: 128 bytes, which hold a secret."""
