"""The torch.distributed backend.

`group.Group` is the process group. It describes each call with `calls.Calls`, and runs it with
`runner.Runner`. Every `import torch` loads this file through an entry point, so the file imports
nothing until it is used.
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
    import torch
    import torch.distributed as dist

    # Counting GPUs may initialise their driver, which an import must not do, so `_create` counts.
    devices = DEVICE_TYPES if torch.backends.cuda.is_built() else ("cpu",)
    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, devices=list(devices))


def _create(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    import torch
    import torch.distributed as dist

    from .group import Group

    # PyTorch puts its own tensors on a GPU if the backend claims to support one.
    devices = list(DEVICE_TYPES) if torch.cuda.device_count() else ["cpu"]
    dist.Backend.backend_capability[NAME] = devices
    return Group(store, rank, size, timeout, devices)
