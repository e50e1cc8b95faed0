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
