"""What a PyTorch program can use beyond `torch.distributed`. Most programs need none of it."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from ._communicator import shared_memory
from ._errors import InvalidArgumentError
from ._torch.creation import create_from_store
from ._torch.operations import runner_of

__all__ = ["collective_count", "create_group", "shared_zeros"]


def create_group(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta = dist.default_pg_timeout,
    *,
    via_host: bool = False,
) -> dist.ProcessGroup:
    """Makes a group of the `size` processes that call this with the same store.

    The group needs no default group, and `destroy_process_group` does not end it. End it with its
    `shutdown()`. Groups that start at the same time need different key prefixes.
    With `via_host`, GPU tensors are copied through the host, as Gloo copies them.
    """
    if not 0 <= rank < size:
        raise InvalidArgumentError(f"there is no rank {rank} in a group of {size}")
    return create_from_store(store, rank, size, timeout, via_host)


def collective_count(group: dist.ProcessGroup | None = None) -> int | None:
    """How many collectives oxccl has run for this rank in `group`, or else in the default group.

    It is None if oxccl does not serve the group.
    """
    runner = runner_of(group or dist.distributed_c10d._get_default_group())
    return runner.collective_count if runner else None


def shared_zeros(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """A CPU tensor of zeros that peers on the same host read and write without a copy.

    Each allocation holds a file descriptor, so make a few large tensors and reuse them.
    """
    like = torch.empty(shape, dtype=dtype, device="meta")
    # `frombuffer` refuses an empty buffer.
    memory = shared_memory(max(like.numel(), 1) * like.element_size())
    return torch.frombuffer(memory, dtype=like.dtype)[: like.numel()].view(like.shape)
