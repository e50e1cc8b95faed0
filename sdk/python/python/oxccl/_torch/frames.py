"""Finds the stack frames of PyTorch's functions, for what PyTorch does not pass to a backend."""

import inspect
from types import FrameType


def calling_frame(function: str) -> FrameType | None:
    """The frame of this thread's innermost running call to a function of that name."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame
