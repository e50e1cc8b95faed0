"""The process group for a `Backend` that shares it with no other backend.

PyTorch's own group would do, but for two things. It adds 5 to 10 us to each call. And it wraps each
work in another, which before 2.16 never reports completion or the source of a message, and which
never reports a failure to a poll. A `Group` sends calls through PyTorch's dispatcher all the same,
so that hooks, dispatch modes and the profiler see them, and returns the backend's own works.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import NAME, is_at_least
from .backend import Backend
from .dynamo import skip_dynamo
from .operations import STARTED
from .work import FINISHED, Work, wants_flight_recorder

_SHORT_PATH_BYTES = 256 << 10
"""The largest blocking all-reduce that skips the dispatcher, which could double its time."""

_Base = dist.ProcessGroup
_dispatch_modes = torch._C._len_torch_dispatch_stack


def _has_lazy_sign(values: Sequence[Any]) -> bool:
    """Whether a tensor among `values` is negated or conjugated only as it is read.

    The dispatcher would give the backend a copy of that tensor, and lose what the call writes.
    """
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_neg() or value.is_conj():
                return True
        elif type(value) is list and _has_lazy_sign(value):
            return True
    return False


def _dispatched(name: str) -> Callable[..., Any]:
    """A method that calls PyTorch's method `name`, and returns the work that the backend made."""
    dispatch = getattr(_Base, name)

    def method(self: "Group", *arguments: Any, **options: Any) -> Any:
        if _has_lazy_sign(arguments):
            return getattr(self._backend, name)(*arguments, **options)
        works: list[Work] = []
        outer, STARTED.works = STARTED.works, works
        try:
            wrapped = dispatch(self, *arguments, **options)
        finally:
            STARTED.works = outer
        # A dispatch mode may have answered in the backend's place.
        return works[-1] if works else wrapped

    # C++ would call this override again, unless it finds that the caller has the override's name.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


@skip_dynamo
class Group(_Base):  # type: ignore[misc,valid-type]
    """A group whose calls on `device_types` all go to `backend`."""

    def __init__(self, store: dist.Store, backend: Backend, device_types: list[str]) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = registered = backend
        is_debugged = dist.get_debug_level() == dist.DebugLevel.DETAIL
        if is_debugged and not backend.supports_reconfigure:
            registered = c10d._create_process_group_wrapper(
                backend, NAME, store, backend.rank(), backend.size(), backend.options._timeout
            )
        self._set_default_backend(self.BackendType.CUSTOM)
        for device_type in device_types:
            self._register_backend(torch.device(device_type), self.BackendType.CUSTOM, registered)
        checks_nans = os.getenv("TORCH_DIST_NAN_CHECK") == "1"
        self._has_observers = is_debugged or checks_nans or wants_flight_recorder()

    def getBackendName(self) -> str:
        # This is never "gloo", since DDP would then cast the backend to Gloo's class.
        return NAME

    def allreduce(self, tensors: Any, *arguments: Any, **options: Any) -> Any:
        runner = self._backend.current_runner
        if (
            runner
            and len(arguments) == 1
            and not (self._has_observers or _dispatch_modes())
            and runner.try_plain_all_reduce(tensors, arguments[0], _SHORT_PATH_BYTES)
        ):
            return FINISHED
        return _dispatch_allreduce(self, tensors, *arguments, **options)

    allreduce_coalesced = _dispatched("allreduce_coalesced")
    reduce = _dispatched("reduce")
    broadcast = _dispatched("broadcast")
    allgather = _dispatched("allgather")
    allgather_coalesced = _dispatched("allgather_coalesced")
    all_gather_single = _dispatched("all_gather_single")
    all_gather_single_coalesced = _dispatched("all_gather_single_coalesced")
    reduce_scatter = _dispatched("reduce_scatter")
    reduce_scatter_single = _dispatched("reduce_scatter_single")
    reduce_scatter_single_coalesced = _dispatched("reduce_scatter_single_coalesced")
    gather = _dispatched("gather")
    scatter = _dispatched("scatter")
    alltoall = _dispatched("alltoall")
    all_to_all_single = _dispatched("all_to_all_single")
    barrier = _dispatched("barrier")
    send = _dispatched("send")
    recv = _dispatched("recv")
    recv_anysource = _dispatched("recv_anysource")
    _end_coalescing = _dispatched("_end_coalescing")

    if is_at_least("2.16"):
        gather_single = _dispatched("gather_single")
    else:

        def gather_single(self, *arguments: Any) -> Any:
            """The dispatcher does not lead to a Python backend's method."""
            return self._backend.gather_single(*arguments)

    # The other old names lead here through C++, which would take an alias for a second override.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    gather_into_tensor = gather_single

    def register_pre_hook(self, *arguments: Any, **options: Any) -> None:
        self._has_observers = True
        super().register_pre_hook(*arguments, **options)

    def register_post_hook(self, *arguments: Any, **options: Any) -> None:
        self._has_observers = True
        super().register_post_hook(*arguments, **options)

    def split_group(self, ranks: list[int], *arguments: Any, **options: Any) -> "Group | None":
        if self.rank() not in ranks:
            return None
        return _adopt(super().split_group(ranks, *arguments, **options))


_dispatch_allreduce = _dispatched("allreduce")


class ReconfigurableGroup(Group):
    """C++ reads a backend's rank and size from fields that Python cannot change."""

    def getRank(self) -> int:
        return int(self._backend.rank())

    def getSize(self) -> int:
        return int(self._backend.size())


def _adopt(plain: dist.ProcessGroup) -> Group:
    """A `Group` in place of a group that PyTorch has just made around a `Backend`."""
    backend = plain._get_backend(plain._device_types[0])
    device_types = dist.Backend.backend_capability[NAME]
    group = Group(plain.get_group_store(), getattr(backend, "wrapped_pg", backend), device_types)
    group.bound_device_id = plain.bound_device_id
    group._set_group_name(plain.group_name)
    group._set_group_desc(plain.group_desc)
    return group


@functools.cache
def adopt_shrunk_groups() -> None:
    """PyTorch registers any shrunk backend under Gloo's type, and DDP would then crash on it."""
    make_group = c10d._create_shrunk_process_group

    def adopting(backend: Any, *arguments: Any, **options: Any) -> dist.ProcessGroup:
        plain = make_group(backend, *arguments, **options)
        if not isinstance(backend, Backend):
            return plain
        c10d._world.pg_backend_config.pop(plain, None)
        return _adopt(plain)

    c10d._create_shrunk_process_group = adopting
