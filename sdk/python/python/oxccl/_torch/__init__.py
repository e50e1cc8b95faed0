"""The torch.distributed backend.

`operations.Operations` has the calls that PyTorch makes. It describes each with `calls.Calls`, and
runs it with `runner.Runner`. From PyTorch 2.14 on, those calls belong to a `backend.Backend`, which
is usually inside a `group.Group`. Earlier releases get a `standalone_group.StandaloneGroup`.
`creation` makes them.

Every `import torch` loads this file through an entry point, so the file imports nothing until it is
used.
"""

from typing import Any

from .._native import replaces_gloo

NAME = "oxccl"
GLOO = "gloo"
DEVICE_TYPES = ("cpu", "cuda")


def is_at_least(release: str) -> bool:
    """Whether PyTorch is this release, a preview of it, or a later release."""
    import torch

    return bool(torch.__version__ >= f"{release}.0.dev0")


def register() -> None:
    """Makes the backend's name known to `init_process_group`, and replaces Gloo if asked to."""
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    # Counting GPUs may initialise their driver, which an import must not do, so `creation` counts.
    devices = DEVICE_TYPES if torch.backends.cuda.is_built() else ("cpu",)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=list(devices))
    if replaces_gloo():
        from .replace_gloo import replace_gloo

        replace_gloo()


def _create(request: Any, _options: object) -> Any:
    from .creation import create

    return create(NAME, request)
