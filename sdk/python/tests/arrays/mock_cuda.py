"""Gives a PyTorch that has no CUDA what the backend uses of `torch.cuda`, from the driver."""

from contextlib import contextmanager
from ctypes import byref, c_float, c_size_t, c_void_p

import torch
from gpu_arrays import Driver

DEVICE = torch.device("cuda", 0)


class GpuTensor(torch.Tensor):
    """A CPU tensor in managed memory, which says that it is on the GPU."""

    device, is_cpu = DEVICE, False


class MockCuda:
    def __init__(self):
        driver = self._driver = Driver()

        class Event:
            def __init__(self, stream):
                self.handle = c_void_p()
                driver.call("cuEventCreate", byref(self.handle), 2)
                driver.call("cuEventRecord", self.handle, stream.handle)

            def query(self):
                return driver.cuda.cuEventQuery(self.handle) == 0

        class Stream:
            def __init__(self, device):
                self.handle = c_void_p()
                driver.call("cuStreamCreate", byref(self.handle), 1)
                self.cuda_stream = self.handle.value

            def record_event(self):
                return Event(self)

            def wait_event(self, event):
                driver.call("cuStreamWaitEvent", self.handle, event.handle, 0)

            def wait_stream(self, other):
                self.wait_event(Event(other))

            def synchronize(self):
                driver.call("cuStreamSynchronize", self.handle)

        self.current = Stream(DEVICE)
        torch.cuda.Stream, torch.cuda.stream = Stream, self._use
        torch.cuda.current_stream = lambda device=None: self.current
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda.device_count = lambda: 1
        # The memory is never freed.
        torch.Tensor.record_stream = lambda tensor, stream: None
        # Here a buffer for the host needs no pinning.
        empty = torch.empty
        torch.empty = lambda *shape, pin_memory=False, **options: empty(*shape, **options)

    @contextmanager
    def _use(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def full(self, count, value):
        address = c_void_p()
        self._driver.call("cuMemAllocManaged", byref(address), c_size_t(4 * count), 1)
        tensor = torch.frombuffer((c_float * count).from_address(address.value), dtype=torch.float)
        return tensor.fill_(value).as_subclass(GpuTensor)

    def copy(self, target, source):
        """Enqueues a copy on the current stream."""
        ends = c_void_p(target.data_ptr()), c_void_p(source.data_ptr())
        size = c_size_t(source.nbytes)
        self._driver.call("cuMemcpyDtoDAsync_v2", *ends, size, self.current.handle)

    def values(self, tensor):
        """The distinct values in `tensor`, once the current stream has done its work."""
        self.current.synchronize()
        return tensor.as_subclass(torch.Tensor).unique().tolist()
