"""A process group for torchft, which must be installed."""

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from .torch import create_group

__all__ = ["ProcessGroupOxccl"]


class ProcessGroupOxccl(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of torchft's `ProcessGroupGloo`. Each quorum forms a new oxccl job."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        # A failed call on a GPU would end the process, which torchft needs to survive.
        return create_group(store, rank, world_size, self._timeout, via_host=True)

    def getBackendName(self) -> str:
        return "torchft-oxccl"

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()
