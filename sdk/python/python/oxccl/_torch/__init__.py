"""The torch.distributed backend.

Every `import torch` loads this file, through an entry point, so it imports nothing until asked.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import timedelta

    from torch.distributed import ProcessGroup, Store

NAME = "oxccl"
DEVICE_TYPES = ("cpu", "cuda")


def register() -> None:
    """Makes the backend's name known to `init_process_group`."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, devices=list(DEVICE_TYPES))


def _create(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    from .group import Group

    return Group(store, rank, size, timeout)
