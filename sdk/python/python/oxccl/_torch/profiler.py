"""The events that PyTorch's profiler shows for calls, such as `oxccl:all_reduce`."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.futures import Future

is_profiling = torch._C._autograd._profiler_enabled


class ProfilerEvent:
    """An event that starts now. An asynchronous event need not nest with its thread's others."""

    def __init__(self, title: str, inputs: Sequence[Tensor], is_async: bool) -> None:
        self._thread = threading.current_thread() if is_async else None
        self._ended: Future[None] = Future()
        record = torch.autograd._record_function_with_args_enter(title, *inputs)
        # The future carries this thread's profiler to the thread that ends the event.
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)

    def end(self) -> None:
        if threading.current_thread() is not self._thread:
            self._ended.set_result(None)
            return
        # The profiler takes an event to be asynchronous only if another thread ends it.
        thread = threading.Thread(target=self.end, name="oxccl-profiler")
        thread.start()
        thread.join()
