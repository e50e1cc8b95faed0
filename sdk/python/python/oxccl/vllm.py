"""The entry point of the plugin that gives the collectives of vLLM's CPU build to oxccl.

Every vLLM process loads this file, on any kind of device, so it imports nothing of vLLM until the
plugin is asked for.
"""

from ._native import replaces_gloo

__all__ = ["platform"]


def platform() -> str | None:
    """The name of the platform class for vLLM to use, or None to leave the choice to vLLM.

    It is None unless OXCCL_REPLACE_GLOO is set and vLLM would run on CPUs.
    """
    if not replaces_gloo():
        return None
    try:
        from vllm.platforms import cpu_platform_plugin
    except ImportError:
        return None
    return "oxccl._vllm.Platform" if cpu_platform_plugin() else None
