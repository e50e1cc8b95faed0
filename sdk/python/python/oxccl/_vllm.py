"""The classes that vLLM loads by name once `oxccl.vllm.platform` has chosen them."""

import functools
from typing import Any

from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

from ._torch import NAME

_CpuPlatform: Any = resolve_obj_by_qualname(cpu_platform_plugin())
"""The class that vLLM would have used. It has a separate one for AMD's Zen processors."""


class Platform(_CpuPlatform):  # type: ignore[misc]
    dist_backend = NAME

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__name__}.Communicator"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        # A compiled model includes its collectives, and vLLM caches it under a hash of the
        # configuration. This entry keeps runs with and without the plugin from sharing one.
        if isinstance(vllm_config.additional_config, dict):
            vllm_config.additional_config[NAME] = True


@functools.cache
def __getattr__(name: str) -> type:
    """Defines `Communicator` on first use, since importing its base class needs `Platform`."""
    if name != "Communicator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    class Communicator(CpuCommunicator):  # type: ignore[misc]
        def _all_group_ranks_share_shm_group_name(self) -> bool:
            """False makes vLLM call `torch.distributed` instead of its own shared-memory code."""
            return False

    return Communicator
