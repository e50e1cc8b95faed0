"""Translates PyTorch's calls to oxccl's, and rejects calls whose tensors do not fit."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import KINDS, Call
from .elements import reduction, wire_type
from .staging import Span, Staging

Blocks: TypeAlias = Tensor | Sequence[Tensor]
"""A block for each rank: either equal parts of one tensor, or one tensor per rank."""

_TAGS = range(-(2**31), 2**32)


class Calls:
    """The oxccl calls that implement one PyTorch call, on `rank` of `size`.

    `title` and `inputs` are what the profiler shows of the call.
    """

    def __init__(
        self, title: str, inputs: Sequence[Tensor], staging: Staging, rank: int, size: int
    ) -> None:
        self.title, self.inputs, self.staging = title, inputs, staging
        self.list: list[Call] = []
        self._rank, self._size = rank, size

    def barrier(self) -> None:
        self.list.append(Call(KINDS["barrier"]))

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        span = self.staging.output([tensor], reads=True)
        self._add("all_reduce", tensor, span, span, op=op)

    def reduce(self, tensor: Tensor, root: int, op: Any) -> None:
        if self._rank == root:
            input = output = self.staging.output([tensor], reads=True)
        else:
            input, output = self._source(tensor), Span()
        self._add("reduce", tensor, input, output, op=op, peer=root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        span = self._source(tensor) if self._rank == root else self.staging.output([tensor])
        self._add("broadcast", tensor, span, span, peer=root)

    def all_gather(self, output: Blocks, input: Tensor) -> None:
        blocks, counts = self._blocks("all_gather", output, input)
        whole = self.staging.output(blocks)
        own = self.staging.input([input])
        if not self._may_alias(whole, own, counts, input):
            own = self.staging.input([input], copy=True)
        self._add_blocks("all_gather", input, own, whole, counts)

    def reduce_scatter(self, output: Tensor, input: Blocks, op: Any) -> None:
        blocks, counts = self._blocks("reduce_scatter", input, output)
        own = self.staging.output([output])
        whole = self.staging.input(blocks)
        if not self._may_alias(whole, own, counts, output):
            whole = self.staging.input(blocks, copy=True)
        self._add_blocks("reduce_scatter", output, whole, own, counts, op)

    # In the next four calls no rank knows whether all blocks are equal, so all use the uneven form.

    def gather(self, outputs: Blocks, input: Tensor, root: int) -> None:
        whole, counts = Span(), None
        if self._rank == root:
            blocks, counts = self._blocks("gather", outputs, input)
            whole = self.staging.output(blocks)
        self._add(
            "gather_v",
            input,
            self._input_without_overlap([input], whole),
            whole,
            peer=root,
            counts=counts,
        )

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        own, whole, counts = self.staging.output([output]), Span(), None
        if self._rank == root:
            inputs, counts = self._blocks("scatter", inputs, output)
            whole = self._input_without_overlap(inputs, own)
        self._add("scatter_v", output, whole, own, peer=root, counts=counts)

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        counts = [self._counts("all_to_all", side, inputs[0]) for side in (inputs, outputs)]
        self._exchange(outputs, inputs, *counts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> None:
        _check_types("all_to_all_single", [output], input)
        counts = self._split("input", input, input_rows), self._split("output", output, output_rows)
        self._exchange([output], [input], *counts)

    def send(self, tensor: Tensor, peer: int, tag: int) -> None:
        self._add("send", tensor, self._source(tensor), Span(), peer=peer, tag=tag_of(tag))

    def recv(self, tensor: Tensor, into: Span, peer: int, tag: int) -> None:
        self._add("recv", tensor, Span(), into, peer=peer, tag=tag_of(tag))

    def _source(self, tensor: Tensor) -> Span:
        """Adds a tensor that is only read, but that PyTorch expects among the call's results."""
        self.staging.results.append(tensor)
        return self.staging.input([tensor])

    def _input_without_overlap(self, inputs: Sequence[Tensor], output: Span) -> Span:
        input = self.staging.input(inputs)
        return self.staging.input(inputs, copy=True) if input.overlaps(output) else input

    def _may_alias(self, whole: Span, own: Span, counts: list[int], like: Tensor) -> bool:
        """Whether the buffers are disjoint, or `own` is this rank's block of `whole`."""
        offset = sum(counts[: self._rank]) * like.itemsize
        return own.address == whole.address + offset or not own.overlaps(whole)

    def _exchange(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        counts: list[int],
        output_counts: list[int],
    ) -> None:
        output = self.staging.output(outputs)
        input = self._input_without_overlap(inputs, output)
        self._add(
            "all_to_all_v", inputs[0], input, output, counts=counts, output_counts=output_counts
        )

    def _counts(self, call: str, tensors: Sequence[Tensor], like: Tensor) -> list[int]:
        if len(tensors) != self._size:
            raise InvalidArgumentError(
                f"{call}: the list has {len(tensors)} tensors, and needs one for each of "
                f"{self._size} ranks"
            )
        _check_types(call, tensors, like)
        return [tensor.numel() for tensor in tensors]

    def _blocks(self, call: str, blocks: Blocks, own: Tensor) -> tuple[Sequence[Tensor], list[int]]:
        """The tensors that hold the blocks, and the elements in each block."""
        if isinstance(blocks, Tensor):
            _check_types(call, [blocks], own)
            if blocks.numel() != own.numel() * self._size:
                raise InvalidArgumentError(
                    f"{call}: a tensor of {blocks.numel()} elements does not hold {self._size} "
                    f"ranks' blocks of {own.numel()}"
                )
            return [blocks], [own.numel()] * self._size
        counts = self._counts(call, blocks, own)
        if counts[self._rank] != own.numel():
            raise InvalidArgumentError(
                f"{call}: this rank's tensor has {own.numel()} elements, but its place in the list "
                f"has {counts[self._rank]}"
            )
        return blocks, counts

    def _split(self, side: str, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Converts the rows in each block to elements."""
        rows = tensor.shape[0] if tensor.dim() else 1
        parts = [int(split) for split in splits] or [rows // self._size] * self._size
        if len(parts) != self._size or sum(parts) != rows or min(parts) < 0:
            how = f"as {parts}" if len(splits) else "evenly"
            raise InvalidArgumentError(
                f"all_to_all_single: the {side} has {rows} rows, which do not split {how} among "
                f"{self._size} ranks"
            )
        return [part * math.prod(tensor.shape[1:]) for part in parts]

    def _add_blocks(
        self, kind: str, like: Tensor, input: Span, output: Span, counts: list[int], op: Any = None
    ) -> None:
        if min(counts) == max(counts):
            self._add(kind, like, input, output, op=op)
        else:
            self._add(f"{kind}_v", like, input, output, op=op, counts=counts)

    def _add(
        self,
        kind: str,
        like: Tensor,
        input: Span,
        output: Span,
        *,
        op: Any = None,
        peer: int = 0,
        tag: int = 0,
        counts: list[int] | None = None,
        output_counts: list[int] | None = None,
    ) -> None:
        if not 0 <= peer < self._size:
            raise InvalidArgumentError(
                f"{kind.removesuffix('_v')}: there is no rank {peer} in a group of {self._size}"
            )
        data_type, parts = wire_type(like.dtype)
        code, factor = (0, None) if op is None else reduction(like.dtype, op)
        element_size = like.itemsize // parts
        call = Call(
            KINDS[kind],
            data_type,
            input.address,
            input.size // element_size,
            output.address,
            output.size // element_size,
            code,
            peer,
            tag,
            counts and [count * parts for count in counts],
            output_counts and [count * parts for count in output_counts],
            factor,
        )
        self.list.append(call)


def tag_of(tag: int) -> int:
    """Converts PyTorch's signed tag to oxccl's unsigned tag."""
    if int(tag) not in _TAGS:
        raise InvalidArgumentError(f"the tag {tag} does not fit 32 bits")
    return int(tag) % 2**32


def _check_types(call: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise InvalidArgumentError(f"{call}: tensors of {like.dtype} and {tensor.dtype} differ")
