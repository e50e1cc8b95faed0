"""Gives a new group its communicator.

The default group forms a job, and every later group is a subset of that job. If another backend has
the default group, a new group forms a job unless an earlier job has all of its ranks.

Subsets are taken from a *parent*: a duplicate of the job's first communicator on which no call is
made. So no group's failure keeps the surviving ranks from making another group.
"""

from datetime import timedelta
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .._native import HostComm
from .interfaces import is_one_host
from .operations import runner_of
from .rendezvous import rendezvous, time_limit
from .runner import Runner

_SUBGROUP_JOBS: WeakKeyDictionary[dist.ProcessGroup, list[tuple[list[int], HostComm]]]
_SUBGROUP_JOBS = WeakKeyDictionary()
"""The ranks and the parent of each job that a subgroup formed, by default group.

A job lasts as long as the default group. Ranks destroy subgroups at different times, and would
otherwise disagree on which jobs exist.
"""


def join_group(
    name: str, store: dist.Store, rank: int, size: int, ranks: list[int], timeout: timedelta
) -> Runner:
    """Joins a group of these `ranks` of the default group. The default group itself has none."""
    if not ranks:
        comm = rendezvous(store, rank, size, time_limit(timeout), is_one_host(store, size))
        return Runner(name, comm, timeout, parent=comm.duplicate(), started_job=True)

    world = dist.group.WORLD
    if (runner := runner_of(world)) and runner.parent:
        return join_subset(name, runner.parent, ranks, timeout)
    jobs = _SUBGROUP_JOBS.setdefault(world, [])
    for members, parent in jobs:
        if set(ranks) <= set(members):
            positions = {member: position for position, member in enumerate(members)}
            return join_subset(name, parent, [positions[rank] for rank in ranks], timeout)
    comm = rendezvous(store, rank, size, time_limit(timeout), is_one_host(store, world.size()))
    jobs.append((list(ranks), comm.duplicate()))
    return Runner(name, comm, timeout, started_job=True)


def join_job(
    name: str, store: dist.Store, rank: int, size: int, timeout: timedelta, has_parent: bool = False
) -> Runner:
    """Forms a job of ranks that share `store`, which different launchers may have started."""
    comm = rendezvous(store, rank, size, time_limit(timeout))
    parent = comm.duplicate() if has_parent else None
    return Runner(name, comm, timeout, parent, started_job=True)


def join_subset(name: str, parent: HostComm, ranks: list[int], timeout: timedelta) -> Runner:
    runner = Runner(name, parent.subset(ranks), timeout)
    try:
        # Programs rely on Gloo to return a group only once all of its ranks have asked for it.
        runner.meet()
    except BaseException:
        runner.abort()
        raise
    return runner
