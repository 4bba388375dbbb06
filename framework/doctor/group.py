"""Trying what a job's ranks share: the all-reduce, and a folder with its locks. Every rank makes these calls."""

import fcntl
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import torch
import torch.distributed as dist

from framework import device as devices
from framework.distributed.context import ProcessContext
from framework.distributed.shared_folder import find_folder_owners
from framework.errors import UsageError, abridge
from framework.run_folder.folder import RunFolder

_MESSAGE, _ROUNDS = 2**25, 5  # bytes, about those of one of DDP's buckets
_LOCKS = {
    "Run locks (lockf)": (fcntl.lockf, "Two launches could write to one run."),
    "Study locks (flock)": (fcntl.flock, "Keep a study in PostgreSQL with --storage, and leases on a local disk."),
}


class Finding(NamedTuple):
    subject: str
    text: str
    works: bool = True


def describe_ranks(context: ProcessContext) -> Finding:
    places = context.all_gather_object(
        (socket.gethostname(), devices.name(context.device), torch.__version__)
    )  # waits for all
    hosts, kinds, versions = (Counter(column) for column in zip(*places, strict=True))
    text = f"{', '.join(f'{count} x {kind}' for kind, count in kinds.items())} on {len(hosts)} host(s)"
    if len(versions) > 1:
        return Finding("Ranks", f"{text}, with different versions of torch: {', '.join(versions)}", works=False)
    return Finding("Ranks", text)


def try_all_reduce(context: ProcessContext) -> Finding:
    """The bandwidth is that of the bus, as in nccl-tests, so that it compares between process counts."""
    device, size, seconds = context.device, context.world_size, []
    message = torch.empty(_MESSAGE // 4, device=device)
    for _ in range(_ROUNDS):
        message.fill_(context.rank + 1)
        devices.synchronize(device)
        context.barrier()  # so that no rank's clock includes a wait for another to begin
        start = time.perf_counter()
        context.all_reduce_sum(message)
        devices.synchronize(device)
        seconds.append(time.perf_counter() - start)
    subject = f"{dist.get_backend().replace('nccl', 'NCCL')} all-reduce"
    if not all(
        context.all_gather_object(bool((message == size * (size + 1) / 2).all()))
    ):  # waits for every rank's look
        return Finding(subject, "it gave a wrong sum", works=False)
    bandwidth = _MESSAGE * 2 * (size - 1) / size / min(seconds) / 1e9
    return Finding(subject, f"works on {'two' if size == 2 else size} processes, at {bandwidth:.3g} GB/s")


def try_folder(context: ProcessContext, scratch: Path) -> tuple[Finding, list[Finding]]:
    """Whether all ranks see it, and if so, whether its locks hold between them. Makes `scratch`."""

    def make() -> str | None:
        try:
            scratch.mkdir()
        except OSError as error:
            return f"cannot write to {scratch.parent}: {error.strerror}. Name the place for your runs with --folder."
        return None

    if problem := context.on_main(make):
        return Finding("Folder", problem, works=False), []
    try:
        find_folder_owners(RunFolder(scratch), context)
    except UsageError:
        return Finding("Folder", f"not every host sees {scratch.parent}. Name a shared one with --folder.", False), []
    locks = [
        _try_lock(context, scratch / str(number), subject, *_LOCKS[subject]) for number, subject in enumerate(_LOCKS)
    ]
    return Finding("Folder", f"every rank sees {scratch.parent}"), locks


def _try_lock(
    context: ProcessContext, path: Path, subject: str, lock: Callable[[IO[str], int], object], consequence: str
) -> Finding:
    def takes_it(file: IO[str]) -> bool:
        with suppress(OSError):
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    context.on_main(path.touch)
    with path.open("a") as file:
        is_held = context.on_main(lambda: takes_it(file))
        took = context.all_gather_object(not context.is_main and takes_it(file))  # rank 0 holds it until all have tried
    if not is_held:
        return Finding(subject, f"this file system has none. {consequence}", works=False)
    if any(took):
        ranks = abridge((rank for rank, did in enumerate(took) if did), 8)
        return Finding(subject, f"rank {ranks} got one that rank 0 held. {consequence}", works=False)
    return Finding(subject, "hold between all ranks")
