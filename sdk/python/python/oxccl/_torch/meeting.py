"""How a group's ranks meet through PyTorch's store.

The store outlives restarts and `destroy_process_group`, and its keys come up again, so a job's id
under a fixed key could be a dead job's. Instead each rank draws a ticket from a counter, and rank 0
answers under the ticket's number, which no rank has had before.
"""

import hashlib
import hmac
import os
import threading
from datetime import timedelta

import torch.distributed as dist

from .._errors import DeadlineError, StartupError
from .._native import KINDS, Call, Ranks, backend_settings, create_job

_TICKETS = "oxccl/tickets"
_TAG_BYTES = 32
_FOR_EVER = 2_000_000
"""The seconds that a store's wait can count, in milliseconds of 32 bits."""


def time_limit(timeout: timedelta) -> float | None:
    """A group's timeout in seconds. Errors tell the user to raise OXCCL_TIMEOUT, so that wins."""
    limit = backend_settings().timeout
    if limit is None:
        limit = timeout.total_seconds()
    return limit if 0 < limit < _FOR_EVER else None


def meet(store: dist.Store, rank: int, size: int, limit: float | None) -> Ranks:
    """Forms a job of the ranks that share `store`."""
    settings = {"TIMEOUT": f"{limit or 0:f}"}
    if rank == 0:
        ranks = _host(store, size, settings)
    else:
        ranks = Ranks.join(_ask(store, limit), rank, size, settings)
    # No rank may draw its next ticket while rank 0 still answers with this job's id.
    ranks.run(Call(KINDS["barrier"]))
    return ranks


def _host(store: dist.Store, size: int, settings: dict[str, str]) -> Ranks:
    world_size = dist.get_world_size() if dist.is_initialized() else size
    job = create_job(size == 1 or os.getenv("LOCAL_WORLD_SIZE") == str(world_size), settings)
    met = threading.Event()
    answering = threading.Thread(target=_answer, args=(store, size, _seal(job), met), daemon=True)
    answering.start()
    try:
        return Ranks.join(job, 0, size, settings)
    finally:
        met.set()
        answering.join()


def _answer(store: dist.Store, size: int, answer: bytes, met: threading.Event) -> None:
    answered, pause = 0, 0.001
    while True:
        drawn = store.add(_TICKETS, 0)
        for ticket in range(max(answered, drawn - (size - 1)), drawn):
            store.set(f"{_TICKETS}/{ticket + 1}", answer.hex())
        answered, pause = drawn, min(pause * 1.2, 0.05)
        if met.wait(pause):
            return


def _ask(store: dist.Store, limit: float | None) -> bytes:
    key = f"{_TICKETS}/{store.add(_TICKETS, 1)}"
    try:
        store.wait([key], timedelta(seconds=limit or _FOR_EVER))
    except RuntimeError as cause:
        raise DeadlineError(f"rank 0 of the group did not come: {cause}") from None
    answer = bytes.fromhex(store.get(key).decode())
    store.delete_key(key)
    return _open(answer)


def _key() -> bytes:
    return os.environb.get(b"OXCCL_JOB_KEY", b"")


def _tag(job: bytes) -> bytes:
    return hmac.digest(_key(), b"tag" + job, "sha256")


def _mask(tag: bytes, text: bytes) -> bytes:
    stream = hashlib.shake_256(hmac.digest(_key(), b"mask" + tag, "sha256")).digest(len(text))
    return bytes(byte ^ mask for byte, mask in zip(text, stream, strict=True))


def _seal(job: bytes) -> bytes:
    """Hides and authenticates an id, if there is a key: anyone may read and write the store."""
    tag = _tag(job)
    return tag + _mask(tag, job)


def _open(sealed: bytes) -> bytes:
    tag = sealed[:_TAG_BYTES]
    job = _mask(tag, sealed[_TAG_BYTES:])
    if not hmac.compare_digest(tag, _tag(job)):
        raise StartupError("rank 0 of the group has a different OXCCL_JOB_KEY")
    return job
