"""Collective communication on NumPy arrays, and on any array with DLPack or the buffer protocol.

Every rank of a job runs the same program, and makes the same calls in the same order:

    with oxccl.init() as world:
        data = numpy.full(1024, world.rank, dtype="float32")
        world.all_reduce(data)

Start the program with `oxccl run --np 4 -- python PROGRAM`, torchrun, mpirun or srun.
"""

from ._calls import Calls, Operator
from ._communicator import Communicator, Request, create_job, init, join, shared_memory
from ._device import DeviceCommunicator, StreamCalls
from ._errors import (
    AbortedError,
    DeadlineError,
    DeviceError,
    Error,
    InvalidArgumentError,
    LeftOutError,
    MismatchError,
    PeerGoneError,
    PluginError,
    StartupError,
    TransportError,
)
from ._native import VERSION as _VERSION

__version__ = _VERSION

__all__ = [
    "AbortedError",
    "Calls",
    "Communicator",
    "DeadlineError",
    "DeviceCommunicator",
    "DeviceError",
    "Error",
    "InvalidArgumentError",
    "LeftOutError",
    "MismatchError",
    "Operator",
    "PeerGoneError",
    "PluginError",
    "Request",
    "StartupError",
    "StreamCalls",
    "TransportError",
    "create_job",
    "init",
    "join",
    "shared_memory",
]
