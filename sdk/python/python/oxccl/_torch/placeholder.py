"""A placeholder for the C++ backend that PyTorch expects a group to have."""

from typing import Any

import torch
import torch.distributed as dist

from . import NAME


class Capabilities:
    """What PyTorch asks a backend before it takes a special path, such as for a `device_id`."""

    supports_splitting = supports_shrinking = supports_coalescing = supports_time_estimate = False

    def name(self) -> str:
        return NAME

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


class _Backend(Capabilities, torch._C._distributed_c10d.Backend):  # type: ignore[misc]
    """A backend that makes no calls. Some releases crash if a property is not defined."""

    options = None
    supports_reconfigure = supports_window = _supports_time_estimate = False

    def getBackendName(self) -> str:
        return NAME


def register(group: dist.ProcessGroup, device_types: list[str]) -> Any:
    """Registers the device types that `group` supports. The group must keep the result alive."""
    backend = None
    # From 2.15 on, PyTorch attaches hooks to a new group's backend, so one must exist. Python can
    # create a backend from 2.14 on.
    if torch.__version__ >= "2.14.0.dev0":
        backend = _Backend(group.rank(), group.size())
        group._set_default_backend(group.BackendType.CUSTOM)
    for device_type in device_types:
        group._register_backend(torch.device(device_type), group.BackendType.CUSTOM, backend)
    return backend
