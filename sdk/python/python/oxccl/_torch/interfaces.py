"""Chooses the network on which a job's ranks meet, where oxccl's own settings do not."""

import ipaddress
import os
import socket

import torch.distributed as dist

from .._errors import StartupError
from .._native import backend_settings


def gloo_interfaces() -> dict[str, str]:
    """The settings that stand for GLOO_SOCKET_IFNAME, which lists whole names."""
    value = os.getenv("GLOO_SOCKET_IFNAME", "")
    names = [name.strip() for name in value.split(",") if name.strip()]
    if not names or backend_settings().has_socket_ifname:
        return {}
    present = [name for _, name in socket.if_nameindex()]
    if not set(names) & set(present):
        raise StartupError(
            f"GLOO_SOCKET_IFNAME={value!r} names no interface of {socket.gethostname()}, which "
            f"has {', '.join(present)}"
        )
    return {"SOCKET_IFNAME": "=" + ",".join(names)}


def address_towards(store: dist.Store) -> str | None:
    """This host's address on the network of the store, which every rank is known to reach.

    There is none if the user has chosen interfaces, or if this rank reaches the store on loopback.
    """
    settings = backend_settings()
    if settings.has_socket_ifname or settings.has_socket_family or gloo_interfaces():
        return None
    return _source_address(store)


def is_one_host(store: dist.Store, world_size: int) -> bool:
    """Whether all ranks are known to be on this host, so that they need only loopback."""
    if os.getenv("LOCAL_WORLD_SIZE") != str(world_size):
        return False
    # vLLM sets that variable wherever its ranks run, so torchrun's count of hosts or the store's
    # address must confirm it.
    hosts = os.getenv("GROUP_WORLD_SIZE")
    return hosts == "1" if hosts else _source_address(store) is None


def _source_address(store: dist.Store) -> str | None:
    """The address from which this host reaches the store, unless that is loopback or unknown."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, dist.TCPStore) else os.getenv("MASTER_ADDR")
    try:
        routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return None
    # IPv4 comes first, as in the rest of oxccl. Connecting a UDP socket sends nothing.
    for family, kind, _, _, remote in sorted(routes, key=lambda route: route[0]):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(remote)
                address = ipaddress.ip_address(probe.getsockname()[0])
        except OSError:
            continue
        if not (address.is_loopback or (address.version == 6 and address.is_link_local)):
            return str(address)
    return None
