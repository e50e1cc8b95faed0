"""Gives a new group its communicator.

The default group forms a job, and every later group is a subset of that job. If another backend has
the default group, a new group forms a job unless an earlier job has all of its ranks.

Subsets are taken from a *parent*: a duplicate of the job's first communicator on which no call is
made. So no group's failure keeps the surviving ranks from making another group.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .._native import HostComm
from .interfaces import is_one_host
from .operations import runner_of
from .rendezvous import rendezvous, time_limit
from .runner import GroupOptions, Runner

_SUBGROUP_JOBS: WeakKeyDictionary[dist.ProcessGroup, list[tuple[list[int], HostComm]]]
_SUBGROUP_JOBS = WeakKeyDictionary()
"""The ranks and the parent of each job that a subgroup formed, by default group.

A job lasts as long as the default group. Ranks destroy subgroups at different times, and would
otherwise disagree on which jobs exist.
"""


def join_group(options: GroupOptions, request: Any, on_new_job: Callable[[], None]) -> Runner:
    """Joins the group of a `_DistributedBackendOptions`. Calls `on_new_job` if that forms a job."""
    store, size, timeout = request.store, request.group_size, request.timeout

    def form_job(world_size: int) -> HostComm:
        one_host = is_one_host(store, world_size)
        comm = rendezvous(store, request.group_rank, size, time_limit(timeout), one_host)
        on_new_job()
        return comm

    # The default group lists no ranks.
    if not (ranks := request.global_ranks_in_group):
        comm = form_job(size)
        return Runner(options, comm, timeout, parent=comm.duplicate())

    world = dist.group.WORLD
    if (runner := runner_of(world)) and runner.parent:
        return join_subset(options, runner.parent, ranks, timeout)
    jobs = _SUBGROUP_JOBS.setdefault(world, [])
    for members, parent in jobs:
        if set(ranks) <= set(members):
            positions = {member: position for position, member in enumerate(members)}
            return join_subset(options, parent, [positions[rank] for rank in ranks], timeout)
    comm = form_job(world.size())
    jobs.append((list(ranks), comm.duplicate()))
    return Runner(options, comm, timeout, parent=None)


def join_subset(
    options: GroupOptions, parent: HostComm, ranks: list[int], timeout: timedelta
) -> Runner:
    runner = Runner(options, parent.subset(ranks), timeout, parent=None)
    try:
        # Programs rely on Gloo to return a group only once all of its ranks have asked for it.
        runner.wait_for_ranks()
    except BaseException:
        runner.abort()
        raise
    return runner
