"""Keeps `torch.compile` out of the backend.

Dynamo compiles any Python that runs under a compiled function, even code that DDP's C++ calls, and
it fails on this backend. `torch.compiler.disable` would take seconds to import and microseconds in
every call.
"""

from types import FunctionType
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)

_frames = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def skip_dynamo(cls: _Class) -> _Class:
    """Makes Dynamo skip the class's methods and everything that they call."""
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            _frames.set_code_exec_strategy(method.__code__, _SKIP_WITH_CALLEES)
    return cls
