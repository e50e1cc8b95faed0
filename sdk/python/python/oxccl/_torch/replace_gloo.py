"""Makes oxccl serve the groups that a program asks of "gloo". They keep that name."""

import functools
import inspect
import warnings
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import GLOO, is_at_least

_SUBSTITUTE = "oxccl_as_gloo"
"""The name under which a release before 2.14 creates such a group."""


def replace_gloo() -> None:
    devices = dist.Backend.backend_capability[GLOO]
    if is_at_least("2.14"):
        # A group has one backend of each type. DDP casts a backend of Gloo's type to Gloo's class,
        # and another device's backend may have the type CUSTOM, so neither type will do.
        kind = dist.ProcessGroup.BackendType.UNDEFINED
        dist.Backend.register_backend(GLOO, _create, True, devices, _backend_type=kind)
        # PyTorch 2.15 expects "gloo" to feed the flight recorder by itself.
        if hasattr(c10d, "_FR_SELF_RECORDING_BACKENDS"):
            c10d._FR_SELF_RECORDING_BACKENDS -= {GLOO}
    else:
        dist.Backend.register_backend(_SUBSTITUTE, _create, True, devices)
        _redirect_new_groups()


def _create(request: Any, _options: object) -> Any:
    from .creation import create

    return create(GLOO, request)


def _redirect_new_groups() -> None:
    """Wraps the function that makes every group, since it constructs Gloo's class by name."""
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def redirected(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(make_group).bind(*arguments, **options)
        backend = call.arguments["backend"]
        config = dist.BackendConfig(backend)
        backends = set(config.get_device_backend_map().values())
        if backends != {GLOO}:
            if GLOO in backends:
                warnings.warn(
                    f'OXCCL_REPLACE_GLOO leaves "{config}" to Gloo: before PyTorch 2.14, oxccl '
                    "cannot share a group with another backend",
                    stacklevel=1,
                )
            return make_group(*arguments, **options)
        call.arguments["backend"] = _SUBSTITUTE
        group, store = make_group(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(config)
        return group, store

    c10d._new_process_group_helper = redirected
