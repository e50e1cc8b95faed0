"""Sends and receives that stay on the GPU, and their batches.

On a stream, a receive blocks every later send, and the reverse. A batch's transfers must therefore
be enqueued together, so they are collected until the batch is complete.
"""

import threading
from datetime import timedelta
from types import FrameType

from torch import Tensor
from torch.distributed import distributed_c10d
from torch.futures import Future

from .._errors import InvalidArgumentError
from .batch import OpenBatch
from .calls import Calls
from .device import GpuComm
from .dynamo import skip_dynamo
from .frames import calling_frame
from .work import NO_TIMEOUT, Work


def may_stay_on_gpu(tensor: Tensor, tag: int) -> bool:
    """A GPU matches messages in order. One that has a tag may be received out of order, or from
    any rank, so it goes through the host.
    """
    return not tensor.is_cpu and tag == 0


@skip_dynamo
class GpuTransfer(Work):
    """A send or a receive, which has a work of its own once it has been enqueued."""

    def __init__(self, calls: Calls, peer: int, batch: OpenBatch | None = None) -> None:
        super().__init__(calls.staging.results)
        self._calls: Calls | None = calls
        self._peer, self._batch = peer, batch
        self._work: Work | None = None

    @staticmethod
    def enqueue_together(gpu: GpuComm, transfers: list["GpuTransfer"]) -> None:
        """Enqueues the transfers as one group, on the side stream."""
        parts = [transfer._calls for transfer in transfers if transfer._calls]
        calls = [call for part in parts for call in part.list]
        works = gpu.enqueue_async(calls, [part.staging for part in parts])
        for transfer, work in zip(transfers, works, strict=True):
            transfer._work, transfer._calls, transfer._batch = work, None, None

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return bool(self._batch and self._batch.defers_waits()) or self._enqueued().wait(timeout)

    def block_current_stream(self) -> None:
        self.wait()

    def _get_future(self) -> Future[list[Tensor]]:
        return self._enqueued()._get_future()

    def _test(self) -> bool:
        return self._work is not None and self._work._test()

    def _source_rank(self) -> int:
        return self._peer

    source_rank = _source_rank

    def _enqueued(self) -> Work:
        if self._work is None:
            raise InvalidArgumentError(
                "this send or receive of a GPU tensor has not started, because its batch has not "
                "ended"
            )
        return self._work


def listed_batch_frame() -> FrameType | None:
    """The frame of PyTorch's `batch_isend_irecv`, if this thread is inside it."""
    frame = calling_frame("batch_isend_irecv")
    return frame if frame and frame.f_globals is vars(distributed_c10d) else None


class ListedBatch(threading.local):
    """This thread's transfers of a running `batch_isend_irecv`.

    PyTorch passes them one by one, and marks no end, to a backend that returns a work for each. The
    function's own argument says how many there are.
    """

    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._transfers: list[GpuTransfer] = []
        self._count = 0

    def add(self, frame: FrameType, transfer: GpuTransfer) -> list[GpuTransfer]:
        """Returns all of the transfers if this is the last, and otherwise none."""
        if frame is not self._frame:
            # This also drops the transfers of a batch that raised halfway.
            self._frame, self._transfers = frame, []
            listed = frame.f_locals["p2p_op_list"]
            self._count = sum(may_stay_on_gpu(op.tensor, op.tag) for op in listed)
        self._transfers.append(transfer)
        if len(self._transfers) < self._count:
            return []
        whole, self._transfers, self._frame = self._transfers, [], None
        return whole
