"""Runs a function as each rank of a job: on threads, or in processes that run this file."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import oxccl

# Long enough for a busy machine, and it ends a test that would hang.
SECONDS = 60


def on_threads(size, function, **settings):
    """What `function(world)` returns on each rank."""
    job = oxccl.create_job(one_host=True)

    def run(rank):
        with oxccl.join(job, rank, size, {"TIMEOUT": SECONDS, **settings}) as world:
            return function(world)

    with ThreadPoolExecutor(size) as pool:
        runs = [pool.submit(run, rank) for rank in range(size)]
    # A rank that fails aborts the others, whose errors would hide its own.
    errors = [run.exception() for run in runs if run.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, oxccl.AbortedError))
    return [run.result() for run in runs]


@contextmanager
def process(function, job, rank, size, **environment):
    """A process that joins `job`, calls `function(world)`, and leaves the rest to the exit."""
    child = subprocess.Popen(
        [sys.executable, __file__, function.__module__, function.__name__, str(rank), str(size)],
        env={**os.environ, "OXCCL_TIMEOUT": str(SECONDS), "JOB": job.hex(), **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def with_peer_process(function, **environment):
    """Rank 0 of a job here, and the process that runs `function` as rank 1."""
    job = oxccl.create_job(one_host=True)
    with (
        process(function, job, 1, 2, **environment) as child,
        oxccl.join(job, 0, 2, {"TIMEOUT": SECONDS}) as world,
    ):
        yield world, child


def exit_of(child):
    """Its exit status, and all that it has yet to say."""
    said, complaints = child.communicate(timeout=SECONDS)
    return child.returncode, said + complaints


if __name__ == "__main__":
    module, name, rank, size = sys.argv[1:]
    function = getattr(importlib.import_module(module), name)
    world = oxccl.join(bytes.fromhex(os.environ["JOB"]), int(rank), int(size))
    function(world)
