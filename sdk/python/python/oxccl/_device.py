"""Communicators on a GPU."""

from contextlib import AbstractContextManager
from typing import Protocol

from . import _native
from ._calls import Calls, grouped
from ._errors import InvalidArgumentError
from ._lifetime import Closable


class _Stream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class StreamCalls(Calls[None]):
    """Calls that are put on a stream, and return without waiting for the device or a peer.

    Their arrays must stay allocated until the stream has passed them. A call does wait while the
    stream's queue is full, and Ctrl-C cannot interrupt that.
    """

    _place: tuple[str, int, int | None]
    _stream: object = None
    """The owner of the stream's handle, which may destroy it with its last reference."""

    def __init__(
        self, ranks: _native.DeviceRanks, rank: int, place: tuple[str, int, int | None]
    ) -> None:
        self._ranks, self._rank, self._place = ranks, rank, place

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._rank

    def group(self) -> AbstractContextManager[Calls[None]]:
        """Gives calls that are enqueued together at the end of a `with` block, unless that raises.

        Sends and receives that would deadlock one at a time are safe in a group.
        """
        return grouped(self, self._enqueue)

    def _make(self, call: _native.Call, views: object, stream: int | None) -> None:
        self._ranks.enqueue([(stream or 0, call)])

    def _enqueue(self, calls: list[_native.Call], streams: list[int | None]) -> None:
        # A barrier has no array to tell its stream by, and so joins the group's other calls.
        usual = next((stream for stream in streams if stream is not None), 0)
        chosen = [usual if stream is None else stream for stream in streams]
        self._ranks.enqueue(list(zip(chosen, calls, strict=True)))


class DeviceCommunicator(StreamCalls, Closable):
    """One rank's part, on its GPU, in a set of ranks.

    Its own calls go on the current stream of their arrays' library, or else the default stream.
    Get one from `Communicator.on_device`. The end of its `with` block waits for the calls, and
    raises a failure that has not been raised yet.
    """

    _ranks: _native.DeviceRanks

    def __init__(
        self, ranks: _native.DeviceRanks, rank: int, size: int, place: tuple[str, int, None]
    ) -> None:
        super().__init__(ranks, rank, place)
        self._size = size

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def on(self, stream: int | _Stream) -> StreamCalls:
        """The same calls on another stream of the device: `gpu.on(stream).all_reduce(data)`.

        That is an object with `__cuda_stream__`, or else a handle, which nothing can check.
        """
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
        if not isinstance(handle, int) or not 0 <= handle < 1 << 64:
            raise InvalidArgumentError(
                f"{stream!r} is neither a stream's handle nor an object with __cuda_stream__"
            )
        calls = StreamCalls(self._ranks, self._rank, (*self._place[:2], handle))
        calls._stream = stream
        return calls

    def synchronize(self) -> None:
        """Waits for the calls on all streams, and raises if any failed. Ctrl-C aborts them.

        A call that failed holds its stream until the communicator is aborted or closed.
        """
        self._ranks.synchronize()

    def _report(self) -> None:
        self._ranks.report()

    def __repr__(self) -> str:
        vendor, number, _ = self._place
        return f"<oxccl.DeviceCommunicator: rank {self.rank} of {self.size}, {vendor}:{number}>"
