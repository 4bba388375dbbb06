"""Finding the other ranks: the key-value store that they share."""

import functools
import ipaddress
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import torch.distributed as dist

from framework.distributed.hosts import namespace_identity
from framework.distributed.launchers import current_launcher, placement
from framework.errors import UsageError, abridge
from framework.torch_compat import default_store

_PATIENCE = timedelta(minutes=30)  # for all ranks to start


@functools.cache
def shared_store() -> dist.Store:
    place = placement()
    if dist.is_initialized():  # a script made the group itself
        return dist.PrefixStore("samerun", default_store())
    if place.size == 1:
        return dist.HashStore()
    if file := current_launcher().prepare_store():
        return dist.FileStore(file, -1)
    store, _, _ = next(dist.rendezvous("env://", place.rank, place.size, timeout=_PATIENCE))
    return dist.PrefixStore(_agree_on_prefix(store, place.rank, place.size), store)


def check_host_names(store: dist.Store) -> None:
    """gloo tells its peers the address that this host's name resolves to. Debian and Ubuntu make that 127.0.1.1.

    One side would then be refused, and the other would wait for it until the time-out.
    """
    place = placement()
    if place.size == 1 or not current_launcher().may_span_hosts:
        return
    loopback = "GLOO_SOCKET_IFNAME" not in os.environ and _resolves_to_loopback()
    store.set(f"host/{place.rank}", f"{_network_identity()} {socket.gethostname() if loopback else ''}")
    hosts = [store.get(f"host/{rank}").decode().partition(" ") for rank in range(place.size)]  # waits for every rank
    if len({network for network, _, _ in hosts}) > 1 and (names := sorted({name for _, _, name in hosts if name})):
        raise UsageError(
            f"The name of the host {abridge(names, 4)} resolves to a loopback address or to none, so the job's other "
            "hosts cannot reach it through gloo. Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts "
            "(`ip -brief address` lists them), or correct /etc/hosts."
        )


def count_local_ranks(store: dist.Store) -> None:
    """A collective. Each pod counts as a host, because it has a name and a network of its own."""
    place, host = placement(), f"{socket.gethostname()} {_network_identity()}"
    store.set(f"host_of/{place.rank}", host)
    ranks = [rank for rank in range(place.size) if store.get(f"host_of/{rank}").decode() == host]  # waits for each
    current_launcher().place = replace(place, local_rank=ranks.index(place.rank), local_size=len(ranks))
    os.environ.update(placement().as_environment())


def _resolves_to_loopback() -> bool:
    """As gloo does, it takes the first address that can be bound, or else the loopback address."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return ipaddress.ip_address(address[0]).is_loopback
    return True


def _network_identity() -> str:
    """The same for all processes that share a loopback interface."""
    return namespace_identity("net") or socket.gethostname()


def _agree_on_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name for this start's keys. torchrun's store outlives a restart, with the addresses of dead ranks in it."""
    mine = uuid.uuid4().hex
    if rank != 0:
        store.set(f"samerun/hello/{rank}", mine)
        prefix = store.get(f"samerun/welcome/{mine}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    while store.add(f"{mine}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all of the {size} ranks started within {_PATIENCE}.")
        for other in range(1, size):  # a hello may be a dead rank's, so answer again until all have joined
            store.set(f"samerun/welcome/{store.get(f'samerun/hello/{other}').decode()}", mine)
        time.sleep(0.01)
    return mine
