"""Arrays that have DLPack and nothing else."""

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("context", c_void_p),
        ("deleter", c_void_p),
    )


capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Floats:
    """float32s at an address, in the format before DLPack 1.0. Records the requested streams."""

    def __init__(self, address, count, device, offset=0):
        self.address, self.count, self.device, self.streams = address, count, device, []
        shape = ctypes.pointer(c_int64(count))
        self.tensor = ManagedTensor(address, device, 1, 2, 32, 1, shape, None, offset)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return capsule(ctypes.addressof(self.tensor), b"dltensor", None)
