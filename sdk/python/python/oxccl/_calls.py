"""The collectives, sends and receives, shared by every way of making a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import index
from typing import Generic, Literal, TypeVar

from ._errors import InvalidArgumentError
from ._native import KINDS, OPS, TYPES, ArrayView, Call
from ._streams import current_stream

Operator = Literal["sum", "product", "max", "min", "average", "and", "or", "xor"]
Counts = Sequence[int] | None

# A vendor, a device number and a stream handle, or None on the host. Without a handle, each call
# uses the current stream of its arrays' library.
DeviceStream = tuple[str, int, int | None] | None
R = TypeVar("R", covariant=True)

_OPERATORS = {name: code for name, code in OPS.items() if name != "scaled_sum"}
# These types are reduced as bytes or as pairs of floats, which is correct only for some operators.
_ALLOWED_OPS = {
    "bool": ("and", "or", "xor", "max", "min"),
    "complex64": ("sum", "average"),
    "complex128": ("sum", "average"),
}


class Calls(ABC, Generic[R]):
    """The calls of a communicator, of its `start`, of a group, or on a stream.

    Arrays are used without a copy, as flat sequences of elements, so their shapes do not matter.
    An array with a block for each rank holds the blocks in rank order. The blocks are equal,
    unless `counts` gives the elements in each. A call is in place if `data` and `out` are the same
    memory, or if the smaller is this rank's block of the larger. They must not overlap in any
    other way.
    """

    _device_stream: DeviceStream = None

    def all_reduce(self, data: object, out: object = None, *, op: Operator = "sum") -> R:
        """Gives every rank the reduction of all ranks' `data`, in `out` or else in place."""
        return self._call("all_reduce", data, data if out is None else out, op)

    def reduce(self, data: object, out: object = None, *, root: int, op: Operator = "sum") -> R:
        """Gives `root` the reduction of all ranks' `data`, in `out` or else in place."""
        out = data if out is None else out
        return self._call("reduce", data, out if root == self.rank else _UNUSED, op, root)

    def broadcast(self, data: object, *, root: int) -> R:
        """Copies the `data` of `root` into every other rank's `data`."""
        return self._call("broadcast", data, data, None, root, writes=root != self.rank)

    def all_gather(self, data: object, out: object, *, counts: Counts = None) -> R:
        """Fills block r of every rank's `out` with rank r's `data`."""
        return self._call("all_gather", data, out, counts=counts)

    def reduce_scatter(
        self, data: object, out: object, *, op: Operator = "sum", counts: Counts = None
    ) -> R:
        """Fills rank r's `out` with the reduction of block r of all `data`."""
        return self._call("reduce_scatter", data, out, op, counts=counts)

    def scan(self, data: object, out: object = None, *, op: Operator = "sum") -> R:
        """Gives rank r the reduction of the `data` of ranks 0 to r, in `out` or else in place.

        `op` may be any operator but "average".
        """
        return self._call("scan", data, data if out is None else out, op)

    def exscan(self, data: object, out: object = None, *, op: Operator = "sum") -> R:
        """Gives rank r the reduction of the `data` of the ranks below r, in `out` or else in place.

        Rank 0's arrays are left unchanged. `op` may be any operator but "average".
        """
        out = data if out is None else out
        return self._call("exscan", data, _UNUSED if self.rank == 0 else out, op)

    def gather(self, data: object, out: object, *, root: int, counts: Counts = None) -> R:
        """Fills block r of the root's `out` with rank r's `data`.

        On other ranks `out` may be None. If the root passes `counts`, the other ranks must pass
        some value too, such as `()`.
        """
        out = out if root == self.rank else _UNUSED
        return self._call("gather", data, out, None, root, counts=counts)

    def scatter(self, data: object, out: object, *, root: int, counts: Counts = None) -> R:
        """Fills rank r's `out` with block r of the root's `data`.

        On other ranks `data` may be None. If the root passes `counts`, the other ranks must pass
        some value too, such as `()`.
        """
        data = data if root == self.rank else _UNUSED
        return self._call("scatter", data, out, None, root, counts=counts)

    def all_to_all(
        self, data: object, out: object, *, counts: Counts = None, out_counts: Counts = None
    ) -> R:
        """Fills block s of rank r's `out` with block r of rank s's `data`."""
        if (counts is None) != (out_counts is None):
            raise InvalidArgumentError("all_to_all: give both counts and out_counts, or neither")
        return self._call("all_to_all", data, out, counts=counts, out_counts=out_counts)

    def barrier(self) -> R:
        """Completes once every rank has entered the barrier."""
        return self._submit(
            Call(KINDS["barrier"], TYPES["uint8"]),
            None,
            self._device_stream and self._device_stream[2],
        )

    def send(self, data: object, to: int, *, tag: int = 0) -> R:
        """Sends `data` to rank `to`. The call may wait until that rank receives the message."""
        return self._call("send", data, _UNUSED, None, to, tag)

    def recv(self, out: object, source: int, *, tag: int = 0) -> R:
        """Fills `out` with a message from rank `source`, which must match in type and length."""
        return self._call("recv", _UNUSED, out, None, source, tag)

    @property
    @abstractmethod
    def rank(self) -> int:
        """This rank, from 0."""

    @abstractmethod
    def _submit(self, call: Call, views: object, stream: int | None) -> R:
        """Submits a call whose memory `views` keeps alive. A barrier may have no stream."""

    def _call(
        self,
        kind: str,
        data: object,
        out: object,
        op: Operator | None = None,
        peer: int = 0,
        tag: int = 0,
        counts: Counts = None,
        out_counts: Counts = None,
        writes: bool = True,
    ) -> R:
        device_stream, stream = None, None
        if self._device_stream:
            vendor, number, stream = self._device_stream
            if stream is None:
                stream = current_stream(kind, (data, out), number) or 0
            device_stream = vendor, number, stream
        if data is out:
            source = target = ArrayView(data, f"{kind}: data", writes, device_stream)
        elif out is _UNUSED:
            source = target = ArrayView(data, f"{kind}: data", False, device_stream)
        else:
            source = target = ArrayView(out, f"{kind}: out", True, device_stream)
            if data is not _UNUSED:
                source = ArrayView(data, f"{kind}: data", False, device_stream)
            if source.dtype != target.dtype:
                raise InvalidArgumentError(
                    f"{kind}: data has {source.dtype}, but out has {target.dtype}"
                )
        call = Call(
            KINDS[kind if counts is None else f"{kind}_v"],
            source.data_type,
            source.address,
            0 if data is _UNUSED else source.len,
            target.address,
            0 if out is _UNUSED else target.len,
            _operator(kind, op, source.dtype) if kind in _REDUCING else 0,
            peer,
            tag,
            None if counts is None else _scaled(counts, source),
            None if out_counts is None else _scaled(out_counts, source),
        )
        return self._submit(call, (source, target), stream)


_REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter", "scan", "exscan"})
# Marks an array that a rank does not use. Using None for that would hide a user's mistake.
_UNUSED = object()


def _operator(kind: str, op: Operator | None, dtype: str) -> int:
    allowed = _ALLOWED_OPS.get(dtype, _OPERATORS)
    if op is None or op not in allowed:
        raise InvalidArgumentError(
            f"{kind}: op is {op!r}, and for {dtype} must be one of {', '.join(allowed)}"
        )
    return _OPERATORS[op]


def _scaled(counts: Sequence[int], view: ArrayView) -> list[int]:
    # Convert first, because NumPy's narrow integers would wrap.
    return [index(count) * view.parts for count in counts]


class _Group(Calls[None]):
    """Collects calls, to run them at the end of a `with` block."""

    def __init__(self, owner: Calls[None]) -> None:
        self._owner, self._device_stream = owner, owner._device_stream
        self.calls: list[Call] = []
        self.streams: list[int | None] = []
        self.views: list[object] = []
        self.is_open = True

    @property
    def rank(self) -> int:
        return self._owner.rank

    def _submit(self, call: Call, views: object, stream: int | None) -> None:
        if not self.is_open:
            raise InvalidArgumentError("the group has ended; make its calls inside the with block")
        self.calls.append(call)
        self.streams.append(stream)
        self.views.append(views)


@contextmanager
def grouped(
    owner: Calls[None], make: Callable[[list[Call], list[int | None]], None]
) -> Iterator[Calls[None]]:
    """Collects calls, and passes them with their streams to `make` unless the block raises."""
    group = _Group(owner)
    try:
        yield group
        group.is_open = False
        make(group.calls, group.streams)
    finally:
        group.is_open = False
        group.views.clear()
