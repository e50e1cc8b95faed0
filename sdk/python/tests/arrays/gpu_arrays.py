"""float32 arrays on CUDA device 0, and a stream of their own, from each of three libraries."""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

import numpy as np
from dlpack_arrays import Floats


class DriverFloats(Floats):
    """An array that names its library's current stream, as CuPy's and Numba's do."""

    def __init__(self, driver, address, count):
        super().__init__(address, count, (2, 0))
        self.driver = driver

    @property
    def __cuda_array_interface__(self):
        return {"stream": self.driver.current.value or 1}


class Driver:
    """The driver alone, which may be the mock driver."""

    def __init__(self):
        self.cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.current = c_void_p()

    def call(self, name, *arguments):
        assert getattr(self.cuda, name)(*arguments) == 0, name

    @contextmanager
    def stream(self):
        self.call("cuStreamCreate", byref(self.current), 1)
        yield self.current.value
        self.current = c_void_p()

    def put(self, values):
        values, address = np.array(values, "float32"), c_void_p()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(values.nbytes))
        self.copy("cuMemcpyHtoDAsync_v2", address, c_void_p(values.ctypes.data), values.nbytes)
        return DriverFloats(self, address.value, values.size)

    def managed(self, values):
        values, address = np.array(values, "float32"), c_void_p()
        self.call("cuMemAllocManaged", byref(address), c_size_t(values.nbytes), 1)
        self.copy("cuMemcpyHtoDAsync_v2", address, c_void_p(values.ctypes.data), values.nbytes)
        return Floats(address.value, values.size, (13, 7))

    def get(self, array):
        values = np.empty(array.count, "float32")
        host, device = c_void_p(values.ctypes.data), c_void_p(array.address)
        self.copy("cuMemcpyDtoHAsync_v2", host, device, values.nbytes)
        return values

    def copy(self, name, target, source, size):
        self.call(name, target, source, c_size_t(size), self.current)
        self.call("cuStreamSynchronize", self.current)


class CuPy:
    def __init__(self):
        import cupy

        self.cupy = cupy

    @contextmanager
    def stream(self):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream if hasattr(stream, "__cuda_stream__") else stream.ptr

    def put(self, values):
        return self.cupy.asarray(np.array(values, "float32"))

    def get(self, array):
        return array.get()


class Torch:
    def __init__(self):
        import torch

        self.torch = torch

    @contextmanager
    def stream(self):
        with self.torch.cuda.stream(stream := self.torch.cuda.Stream()):
            yield stream if hasattr(stream, "__cuda_stream__") else stream.cuda_stream

    def put(self, values):
        # A kernel writes it, so that a call which ignored the stream's order could come too soon.
        return self.torch.from_numpy(np.array(values, "float32") / 2).cuda().mul_(2)

    def get(self, array):
        return array.cpu().numpy()


LIBRARIES = {"driver": Driver, "cupy": CuPy, "torch": Torch}
