"""Finding the other ranks: the key-value store that they share."""

import functools
import os
import subprocess
import time
import uuid
import zlib
from datetime import timedelta

import torch.distributed as dist

from framework.distributed.placement import STORE_FILE, placement

_PATIENCE = timedelta(minutes=10)


@functools.cache
def shared_store() -> dist.Store:
    place = placement()
    if dist.is_initialized():  # a script made the group itself
        return dist.PrefixStore("samerun", dist.distributed_c10d._get_default_store())
    if place.size == 1:
        return dist.HashStore()
    if place.launcher == "samerun":
        return dist.FileStore(os.environ[STORE_FILE], -1)
    if place.launcher == "srun":
        _set_slurm_address()
    store, _, _ = next(dist.rendezvous("env://", place.rank, place.size, timeout=_PATIENCE))
    return dist.PrefixStore(_agree_on_prefix(store, place.rank, place.size), store)


def _set_slurm_address() -> None:
    if "MASTER_ADDR" not in os.environ:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]], text=True)
        os.environ["MASTER_ADDR"] = hosts.split()[0]
    # Every task must arrive at the same port without talking. This range lies below the ports that Linux hands out.
    job, step = int(os.environ["SLURM_JOB_ID"]), os.environ["SLURM_STEP_ID"]
    os.environ.setdefault("MASTER_PORT", str(20000 + (job + zlib.crc32(step.encode())) % 12000))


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
