"""The `Backend` that PyTorch 2.14 and later can hold in any group."""

import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._errors import DeadlineError, InvalidArgumentError
from . import NAME, is_at_least, jobs
from .dynamo import skip_dynamo
from .operations import Operations
from .rendezvous import rendezvous, time_limit
from .runner import GroupOptions, Runner
from .work import FINISHED, Work


@skip_dynamo
class Backend(Operations, c10d.Backend):  # type: ignore[misc]
    """One group's calls on oxccl. `name` is what the program asked for: oxccl or Gloo."""

    supports_splitting = supports_shrinking = True
    # Some releases crash if a property is not defined.
    supports_reconfigure = supports_window = supports_abort_hooks = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(
        self, name: str, rank: int, size: int, timeout: timedelta, runner: Runner | None
    ) -> None:
        c10d.Backend.__init__(self, rank, size)
        self.current_runner = runner
        self._options = c10d.Backend.Options(name, timeout)

    @property
    def options(self) -> Any:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        if self.current_runner:
            self.current_runner.set_timeout(timeout)

    def get_error(self) -> Any:
        if (failure := self._runner.comm.failure()) is None:
            return c10d.ErrorType.SUCCESS
        is_timeout = isinstance(failure, DeadlineError)
        return c10d.ErrorType.TIMEOUT if is_timeout else c10d.ErrorType.COMM_ERROR

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> "Backend | None":
        if self.rank() not in ranks:
            if is_at_least("2.16"):
                return None
            # Returning nothing would crash PyTorch. A `Group` never asks for such a split.
            raise InvalidArgumentError(
                f"split_group leaves out rank {self.rank()}, which needs PyTorch 2.16 in a group "
                "that has several backends; use new_group"
            )
        whole, timeout = self._runner, options._timeout
        runner = jobs.join_subset(whole.options, whole.comm, ranks, timeout)
        return Backend(runner.options.name, runner.rank, runner.size, timeout, runner)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """The ranks outside a new group take no part in making it."""

    def shrink(self, excluded: list[int], flags: int = 0, options: Any = None) -> "Backend":
        from .group import adopt_shrunk_groups

        timeout = (options or self._options)._timeout
        aborts = bool(flags & dist.distributed_c10d.SHRINK_ABORT)
        runner = self._runner.shrink(excluded, aborts, timeout)
        adopt_shrunk_groups()
        return Backend(runner.options.name, runner.rank, runner.size, timeout, runner)


@skip_dynamo
class ReconfigurableBackend(Backend):
    """A backend that has no peers until `reconfigure`, which forms a new job each time.

    The ranks meet through the store, so the old job's state does not matter, and a rank that has
    just started joins in the same way as a survivor.
    """

    supports_reconfigure = True

    def __init__(
        self, options: GroupOptions, store: dist.Store, rank: int, size: int, timeout: timedelta
    ) -> None:
        super().__init__(options.name, rank, size, timeout, None)
        self._group_options = options
        self._store, self._rank, self._size = store, rank, size
        # Handles sort by the first ranks, which orders the ranks of an unordered set.
        self._handle = f"{NAME}:{rank:010}:{uuid.uuid4().hex}"

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, options: Any) -> Work:
        handles = options.handles if isinstance(options.handles, list) else sorted(options.handles)
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise InvalidArgumentError(
                f"reconfigure needs each rank's handle once, and this rank's is {self._handle}"
            )
        self.abort()
        self.shutdown()
        self.current_runner = None
        store = dist.PrefixStore(f"reconfigure/{options.uuid}", self._store)
        rank, size, timeout = handles.index(self._handle), len(handles), self._options._timeout
        comm = rendezvous(store, rank, size, time_limit(options.timeout or timeout))
        runner = Runner(self._group_options, comm, timeout, parent=comm.duplicate())
        self.current_runner, self._rank, self._size = runner, rank, size
        return FINISHED
