"""Finds the current stream of an array's library."""

import sys
from typing import Any

from ._errors import InvalidArgumentError


def current_stream(kind: str, arrays: tuple[object, ...], device: int) -> int | None:
    """The handle of the current stream of the arrays' library, or None if it has no streams.

    DLPack orders a call after that stream's earlier work, but cannot order the stream's later work
    after the call. The call must therefore run on that same stream.
    """
    streams = {_of_library(array, device) for array in arrays} - {None}
    if len(streams) > 1:
        raise InvalidArgumentError(
            f"{kind}: data and out are from libraries whose current streams differ; choose the "
            "call's stream with on(stream)"
        )
    return streams.pop() if streams else None


def _of_library(array: Any, device: int) -> int | None:
    # A library that has not been imported cannot have made the array.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream(device).cuda_stream) if array.is_cuda else None
    if cupy and isinstance(array, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(device).ptr)
    stream: int | None = getattr(array, "__cuda_array_interface__", {}).get("stream")
    # That interface calls CUDA's default stream 1.
    return 0 if stream == 1 else stream
