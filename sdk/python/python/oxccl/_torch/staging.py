"""Presents tensors as flat buffers: directly if possible, and otherwise through copies."""

import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .._errors import InvalidArgumentError
from . import DEVICE_TYPES
from .profiler import ProfilerEvent


class Span(NamedTuple):
    """A buffer's address, and its length in bytes."""

    address: int = 0
    size: int = 0

    def overlaps(self, other: "Span") -> bool:
        return max(self.address, other.address) < min(sum(self), sum(other))


class Staging:
    """The buffers of one PyTorch call. All of its tensors are on the device of `like`.

    With `on_host`, the buffers are in host memory wherever the tensors are. `before_use` is called
    with the tensors of each buffer, and with whether the buffer is a copy.
    """

    def __init__(
        self,
        like: Tensor | None,
        on_host: bool,
        before_use: Callable[[Sequence[Tensor], bool], None],
    ) -> None:
        self.device = torch.device("cpu") if like is None else like.device
        if self.device.type not in DEVICE_TYPES:
            raise InvalidArgumentError(f"tensors must be on the CPU or a GPU, not {self.device}")
        self.results: list[Tensor] = []
        """The value of the call's future."""
        self.held: list[Tensor] = []
        """Tensors that must stay allocated until the call completes."""
        self.written: list[Tensor] = []
        """The memory of the outputs."""
        self.follows: Sequence[Staging] = ()
        """Earlier calls, whose output must be copied back before this call completes."""
        self.event: ProfilerEvent | None = None
        """Ends when the call has finished."""
        self.is_on_host = on_host or self.device.type == "cpu"
        self._before_use = before_use
        self._stages_on_host = on_host and self.device.type != "cpu"
        self._stream = torch.cuda.current_stream(self.device) if self._stages_on_host else None
        self._copies_in: list[tuple[Tensor, Tensor]] = []
        self._copies_back: list[tuple[Tensor, Tensor]] = []
        self._finishing = threading.Lock()

    def input(self, tensors: Sequence[Tensor], copy: bool = False) -> Span:
        """A buffer that holds the tensors, one after another."""
        return self._span(tensors, reads=True, writes=False, copy=copy)

    def output(self, tensors: Sequence[Tensor], reads: bool = False) -> Span:
        """A buffer whose contents end up in the tensors. With `reads`, it starts as a copy."""
        self.results += tensors
        return self._span(tensors, reads=reads, writes=True, copy=False)

    def begin(self) -> None:
        """Copies input into its staging buffers. On a GPU, this uses the current stream."""
        for tensor, staged in self._copies_in:
            staged.copy_(tensor)
        self._copies_in = []

    @property
    def copies_back(self) -> bool:
        """Whether `finish` has work to do."""
        return bool(self._copies_back)

    def finish(self) -> None:
        """Copies staged output back to its tensors. It runs once, even if several threads call."""
        for earlier in self.follows:
            earlier.finish()
        with self._finishing:
            if self._copies_back:
                # A thread may write to inference tensors only in inference mode.
                with torch.inference_mode():
                    self._copy_back()
                self._copies_back = []
            if event := self.event:
                self.event = None
                event.end()

    def _copy_back(self) -> None:
        if self._stream is None:
            for tensor, staged in self._copies_back:
                tensor.copy_(staged)
            return
        # The copy follows the earlier users of the tensors, and the host waits for it.
        with torch.cuda.stream(self._stream):
            for tensor, staged in self._copies_back:
                tensor.copy_(staged)

    def _span(self, tensors: Sequence[Tensor], reads: bool, writes: bool, copy: bool) -> Span:
        parts = [self._memory(tensor) for tensor in tensors if tensor.numel()]
        if not parts:
            return Span()
        self.held += parts
        size = sum(part.nbytes for part in parts)
        is_copied = copy or self._stages_on_host or not _are_contiguous(parts)
        self._before_use(parts, is_copied)
        if writes:
            self.written += parts
        if not is_copied:
            return Span(parts[0].data_ptr(), size)

        counts = [part.numel() for part in parts]
        device = "cpu" if self._stages_on_host else self.device
        flat = torch.empty(
            sum(counts), dtype=parts[0].dtype, device=device, pin_memory=self._stages_on_host
        )
        self.held.append(flat)
        pieces = zip(parts, flat.split_with_sizes(counts), strict=True)
        pairs = [(part, piece.view(part.shape)) for part, piece in pieces]
        if reads:
            self._copies_in += pairs
        if writes:
            self._copies_back += pairs
        return Span(flat.data_ptr(), size)

    def _memory(self, tensor: Tensor) -> Tensor:
        """The tensor's memory, detached from autograd and unaffected by `tensor.data = ...`."""
        if isinstance(tensor, AsyncCollectiveTensor):
            tensor = tensor.trigger_wait()
        if tensor.device != self.device:
            raise InvalidArgumentError(f"one call has tensors on {self.device} and {tensor.device}")
        if tensor.layout is not torch.strided:
            raise InvalidArgumentError(f"this call takes dense tensors, not {tensor.layout}")
        if tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
            raise InvalidArgumentError(
                f"this {type(tensor).__name__} has no memory of its own; pass a plain tensor, such "
                "as a DTensor's to_local()"
            )
        return tensor.data


def _are_contiguous(parts: list[Tensor]) -> bool:
    """Whether the tensors are consecutive and contiguous in one allocation."""
    return all(
        part.is_contiguous() and not (part.is_conj() or part.is_neg()) for part in parts
    ) and all(
        first.data_ptr() + first.nbytes == second.data_ptr()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        for first, second in pairwise(parts)
    )
