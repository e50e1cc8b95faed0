"""Creates what PyTorch asks a backend for: a group, or one device's part of a group."""

import functools
import sys
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import DEVICE_TYPES, GLOO, NAME, is_at_least, jobs
from .frames import calling_frame
from .rendezvous import rendezvous, time_limit
from .runner import GroupOptions, Runner


def create(name: str, request: Any) -> Any:
    """Serves a `_DistributedBackendOptions` for the backend `name`, which is oxccl or Gloo."""
    # PyTorch puts its own tensors on a GPU if the backend claims to support one.
    device_types = dist.Backend.backend_capability[NAME] = _device_types()
    store, rank, size = request.store, request.group_rank, request.group_size
    is_reconfigurable = getattr(request, "enable_reconfigure", False)
    options = GroupOptions(name, via_host=name == GLOO)

    def announce() -> None:
        if name == GLOO and rank == 0:
            _announce_replacement()

    runner = None
    if is_reconfigurable:
        announce()
    else:
        runner = jobs.join_group(options, request, on_new_job=announce)

    if not is_at_least("2.14"):
        from .standalone_group import StandaloneGroup

        assert runner is not None
        return StandaloneGroup(store, runner, device_types)

    from .backend import Backend, ReconfigurableBackend
    from .group import Group, ReconfigurableGroup

    if runner is None:
        backend: Backend = ReconfigurableBackend(options, store, rank, size, request.timeout)
    else:
        backend = Backend(name, rank, size, request.timeout, runner)
    backend.options.global_ranks_in_group = request.global_ranks_in_group
    backend.options.group_name = request.group_id
    if not _is_only_backend():
        return backend
    template = request.process_group
    kind = ReconfigurableGroup if is_reconfigurable else Group
    group = kind(template.get_group_store(), backend, device_types)
    # With a bound device, 2.14 hands this backend to NCCL's as the one to split new groups from.
    if is_at_least("2.15"):
        group.bound_device_id = template.bound_device_id
    return group


def create_from_store(
    store: dist.Store, rank: int, size: int, timeout: timedelta, via_host: bool
) -> dist.ProcessGroup:
    """A group that is a job of its own, and that `torch.distributed` does not keep track of."""
    comm = rendezvous(store, rank, size, time_limit(timeout))
    runner = Runner(GroupOptions(NAME, via_host, is_tracked=False), comm, timeout, parent=None)
    group: dist.ProcessGroup
    if is_at_least("2.14"):
        from .backend import Backend
        from .group import Group

        group = Group(store, Backend(NAME, rank, size, timeout, runner), _device_types())
    else:
        from .standalone_group import StandaloneGroup

        group = StandaloneGroup(store, runner, _device_types())
    weakref.finalize(group, runner.begin_closing).atexit = False
    return group


def _device_types() -> list[str]:
    return list(DEVICE_TYPES) if torch.cuda.device_count() else ["cpu"]


def _is_only_backend() -> bool:
    """Whether the group that PyTorch is making has no other backend, so that a `Group` can be it.

    PyTorch does not pass that on, so this reads a variable of the function that makes the group.
    Without the variable, the answer is no, and PyTorch's own group holds the backend.
    """
    frame = calling_frame("_new_process_group_helper")
    config = frame.f_locals.get("backend_config") if frame else None
    return config is not None and len(set(config.get_device_backend_map().values())) == 1


@functools.cache
def _announce_replacement() -> None:
    sys.stderr.write(
        "oxccl: OXCCL_REPLACE_GLOO is set, so oxccl serves the groups that ask for Gloo\n"
    )
