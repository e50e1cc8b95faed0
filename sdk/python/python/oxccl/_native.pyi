"""The extension module. It is private to the package, because its calls trust raw addresses.

Every wait releases the GIL and runs signal handlers. If a handler raises, as the Ctrl-C handler
does, the exception propagates from the call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Final, final

VERSION: Final[str]

KINDS: Final[dict[str, int]]
"""all_reduce, reduce, broadcast, all_gather, reduce_scatter, gather, scatter, all_to_all, the last
five with _v too, barrier, scan, exscan, send and recv."""

TYPES: Final[dict[str, int]]
"""int8 to int64, uint8 to uint64, float16 to float64, bfloat16, float8_e4m3fn and float8_e5m2."""

OPS: Final[dict[str, int]]
"""sum, product, max, min, average, scaled_sum, and, or and xor."""

@final
class Call:
    """A description of a call on the host or on a device. It can be run any number of times.

    Buffers are addresses, with lengths in elements. A buffer that a rank ignores may be 0, 0:
    `send` has only an input, and `recv` only an output. A call is in place if its buffers are the
    same, or if the smaller is this rank's block of the larger.

    `peer` is the root, or the other rank of a send or receive. `counts` are the block sizes of an
    uneven call. `all_to_all_v` takes `counts` for its input, and `output_counts`. `factor` is the
    bytes of a scaled sum's factor.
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
    """A host call that progresses in the background. Several threads may use it at once."""

    def test(self) -> bool:
        """Whether the call has completed. Raises if the call failed."""

    def peek(self) -> bool:
        """Like `test`, but does not start the timeout of a send or receive."""

    def notify(self, callback: Callable[[], object]) -> bool:
        """Runs `callback`, which must not block, on an oxccl thread when the call completes.

        Returns False, and does nothing, if the call is known to have completed.
        """

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the call, and raises if it failed.

        Returns False after `timeout` seconds. After that or Ctrl-C, the call keeps running.
        """

@final
class HostComm:
    """A communicator on the host. Those still open are closed when the interpreter exits.

    `settings` override the environment's, and are named without `OXCCL_`: `{"TIMEOUT": "30"}`.
    """

    @staticmethod
    def init(settings: Mapping[str, str]) -> HostComm: ...
    @staticmethod
    def join(job: bytes, rank: int, size: int, settings: Mapping[str, str]) -> HostComm: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def timeout(self) -> float | None: ...
    @timeout.setter
    def timeout(self, seconds: float | None) -> None: ...
    def run(self, call: Call) -> None:
        """Runs a call and waits for it. Ctrl-C aborts the communicator."""

    def run_group(self, calls: Sequence[Call]) -> None:
        """Like `run`, for calls that progress together."""

    def start(self, call: Call, keep: object) -> Request:
        """Starts a call. `keep` lives until the call completes, even if the request is dropped."""

    def probe(self, tag: int) -> list[int]:
        """The ranks from which an unreceived message with this tag has arrived. It does not wait.

        Raises if there are none and a rank has died.
        """

    def split(self, color: int | None, key: int) -> HostComm | None: ...
    def duplicate(self) -> HostComm: ...
    def subset(self, ranks: Sequence[int]) -> HostComm: ...
    def shrink(self, excluded: Sequence[int]) -> HostComm: ...
    def on_device(self, vendor: str, number: int) -> DeviceComm:
        """A collective that makes a communicator on a device of "cuda" or "rocm"."""

    def failure(self) -> Exception | None: ...
    def abort(self) -> None: ...
    def begin_closing(self) -> bool:
        """Runs `close` in the background. Returns whether any calls were unfinished."""

    def is_closed(self) -> bool:
        """Whether closing has finished."""

    def close(self) -> None:
        """Waits for background calls, and until peers have what was sent.

        It aborts if a receive is unfinished, or another thread is in a blocking call. Closing twice
        does nothing. Later calls raise `InvalidArgumentError`, which is also the `failure`.
        """

@final
class DeviceComm:
    """A communicator on a device."""

    def enqueue(self, calls: Sequence[tuple[int, Call]]) -> None:
        """Enqueues each call on its stream, as a group. Its memory must outlive the stream's work.

        Waits while a stream's queue is full, and runs no signal handlers during that wait.
        """

    def synchronize(self) -> None:
        """Waits for the calls, and raises if any failed. Ctrl-C aborts the communicator."""

    def synchronize_internal(self) -> None:
        """Like `synchronize`, but a failure does not count as seen by the program."""

    def release_and_wait(self) -> Exception | None:
        """Waits for the calls, releases any held streams, and returns an unseen failure."""

    def set_timeout(self, seconds: float | None) -> None: ...
    def passes_calls_within(self, seconds: int) -> bool:
        """Whether the device finishes the enqueued calls within that time."""

    def report(self) -> None:
        """Like `synchronize`, unless the failure was raised, or this rank aborted or closed."""

    def unacknowledged_failure(self) -> Exception | None:
        """The failure that interrupted a call, until the communicator is aborted or closed."""

    def deliver_failure(self) -> None:
        """Waits up to a second for the peers to be told of this rank's failure."""

    def failure(self) -> Exception | None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

@final
class ArrayView:
    """An array's memory, which stays allocated while the view lives unless it is resized.

    The array must be contiguous. It must be on the host, or on the device of `stream`, which is a
    vendor, a device number and a handle. Error messages start with `name`.
    """

    def __new__(
        cls, array: object, name: str, writes: bool, stream: tuple[str, int, int] | None = None
    ) -> ArrayView: ...
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> str:
        """A name in `TYPES`, or bool, complex64 or complex128."""

    @property
    def data_type(self) -> int:
        """The type that represents `dtype` in a call."""

    @property
    def parts(self) -> int:
        """How many elements of `data_type` make one element of `dtype`."""

    @property
    def len(self) -> int:
        """The length, in elements of `data_type`."""

@final
class SharedMemory:
    """Zeroed bytes that peers on the host read with no copy."""

    def __new__(cls, size: int) -> SharedMemory: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class PublishedId:
    """A rendezvous server, and a token for it that is safe to publish.

    With a job key, the token (`message`) holds the encrypted job id. Without a key, the token
    names a socket that gives the id to this user's processes on this host, and `one_host` is
    implied. `address` is where other hosts reach this host, if the caller knows.
    """

    def __new__(
        cls, one_host: bool, address: str | None, settings: Mapping[str, str]
    ) -> PublishedId: ...
    @staticmethod
    def accept(message: bytes, rank: int, settings: Mapping[str, str]) -> bytes:
        """Turns a token into the job id. Raises `StartupError` if this rank cannot get the id."""

    @property
    def job(self) -> bytes: ...
    @property
    def message(self) -> bytes: ...
    def cancel(self, why: str) -> None:
        """Fails the ranks that wait at the rendezvous server."""

    def close(self) -> None:
        """Stops serving the id."""

@final
class BackendSettings:
    """The settings that the PyTorch backend reads itself."""

    @property
    def timeout(self) -> float | None:
        """`TIMEOUT` in seconds: 0 for no limit, and None if no source sets it."""

    @property
    def torch_continue_on_failure(self) -> bool: ...
    @property
    def has_socket_ifname(self) -> bool: ...
    @property
    def has_socket_family(self) -> bool: ...

def backend_settings() -> BackendSettings:
    """Reads the environment and the settings files. A bad value raises `StartupError`."""

def replaces_gloo() -> bool:
    """Whether `REPLACE_GLOO` is on, or invalid. It prints nothing and raises nothing."""

def create_job(one_host: bool, settings: Mapping[str, str]) -> bytes:
    """Starts a rendezvous server in this process, and returns the secret 128-byte job id."""
