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
    """Calls that are enqueued on a stream, and return without waiting for the device or a peer.

    Their arrays must stay allocated until the stream has finished them. A call does wait while the
    stream's queue is full, and Ctrl-C cannot interrupt that wait.
    """

    _device_stream: tuple[str, int, int | None]
    _stream: object = None
    """Keeps the stream's owner alive, since dropping it may destroy the stream."""

    def __init__(
        self, comm: _native.DeviceComm, rank: int, device_stream: tuple[str, int, int | None]
    ) -> None:
        self._comm, self._rank, self._device_stream = comm, rank, device_stream

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._rank

    def group(self) -> AbstractContextManager[Calls[None]]:
        """Collects calls that are enqueued at the end of a `with` block, unless it raises.

        Sends and receives that would deadlock one at a time are safe in a group.
        """
        return grouped(self, self._enqueue)

    def _submit(self, call: _native.Call, views: object, stream: int | None) -> None:
        self._comm.enqueue([(stream or 0, call)])

    def _enqueue(self, calls: list[_native.Call], streams: list[int | None]) -> None:
        # A barrier has no array to take a stream from, so it uses that of the group's other calls.
        default = next((stream for stream in streams if stream is not None), 0)
        chosen = [default if stream is None else stream for stream in streams]
        self._comm.enqueue(list(zip(chosen, calls, strict=True)))


class DeviceCommunicator(StreamCalls, Closable):
    """One rank's handle on a set of ranks, for calls on the rank's GPU.

    Get it from `Communicator.on_device`. Its calls use the current stream of their arrays'
    library, or else the default stream. The end of its `with` block waits for the calls, and
    raises any failure that has not been raised yet.
    """

    _comm: _native.DeviceComm

    def __init__(
        self, comm: _native.DeviceComm, rank: int, size: int, device_stream: tuple[str, int, None]
    ) -> None:
        super().__init__(comm, rank, device_stream)
        self._size = size

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def on(self, stream: int | _Stream) -> StreamCalls:
        """The same calls on another stream of the device: `gpu.on(stream).all_reduce(data)`.

        `stream` is an object with `__cuda_stream__`, or a raw handle, which cannot be checked.
        """
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
        if not isinstance(handle, int) or not 0 <= handle < 1 << 64:
            raise InvalidArgumentError(
                f"{stream!r} is neither a stream's handle nor an object with __cuda_stream__"
            )
        calls = StreamCalls(self._comm, self._rank, (*self._device_stream[:2], handle))
        calls._stream = stream
        return calls

    def synchronize(self) -> None:
        """Waits for the calls on all streams, and raises if any failed. Ctrl-C aborts them.

        A failed call blocks its stream until the communicator is aborted or closed.
        """
        self._comm.synchronize()

    def _report(self) -> None:
        self._comm.report()

    def __repr__(self) -> str:
        vendor, number, _ = self._device_stream
        return f"<oxccl.DeviceCommunicator: rank {self.rank} of {self.size}, {vendor}:{number}>"
