"""The process group for releases before PyTorch 2.14, in which Python cannot be a `Backend`."""

from typing import Any

import torch
import torch.distributed as dist

from . import NAME
from .dynamo import skip_dynamo
from .operations import Operations
from .runner import Runner
from .work import Work


@skip_dynamo
class StandaloneGroup(Operations, dist.ProcessGroup):  # type: ignore[misc]
    """A group that makes the calls itself, and answers for the backend that it lacks."""

    supports_splitting = supports_shrinking = supports_time_estimate = False

    def __init__(self, store: dist.Store, runner: Runner, device_types: list[str]) -> None:
        # If given a store too, the base constructor makes a class whose methods C++ cannot reach.
        dist.ProcessGroup.__init__(self, runner.rank, runner.size)
        self.current_runner = runner
        self._store, self._name, self._description = store, "", ""
        for device_type in device_types:
            self._register_backend(torch.device(device_type), self.BackendType.CUSTOM, None)

    # PyTorch's short forms of the methods, whose arguments callers may name.

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        return Operations.allreduce(self, tensors, op if opts is None else opts)

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, root: int = 0) -> Work:
        return Operations.broadcast(self, tensors, root if opts is None else opts)

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        return Operations.barrier(self, opts or timeout)

    def _get_backend(self, device: torch.device) -> "StandaloneGroup":
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
