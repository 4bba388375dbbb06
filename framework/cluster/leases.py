"""Leasing GPUs from a pool that other commands, and other users, lease from too."""

import logging
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from framework.cluster import gpus
from framework.cluster.gpus import Gpu, GpuFault
from framework.cluster.locks import FileLocks, Lock
from framework.cluster.redis_locks import RedisLocks
from framework.errors import UsageError

logger = logging.getLogger(__name__)

_LEASES = "/tmp/samerun-gpus"  # not $TMPDIR, which differs between users
_REPEAT_WAITING = 60.0  # seconds


@dataclass(frozen=True)
class GpuOptions:
    gpus: str | None = None  # "auto:N", or a list
    leases: str | None = None
    free_below: float = 0.5
    trials_per_gpu: int = 1


@dataclass(frozen=True)
class Lease:
    gpus: list[Gpu]
    descriptors: list[int]  # whoever inherits these keeps the lease alive

    @property
    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in self.gpus)} if self.gpus else {}


class GpuPool:
    """A GPU is leased to one command at a time. That command may put several of its own runs on it."""

    def __init__(
        self, options: GpuOptions, nproc: int | None, alone: bool = False, on_loss: Callable[[], object] = lambda: None
    ) -> None:
        """Each run takes `nproc` GPUs. One that is `alone` takes all of a list by default.

        `on_loss` is called, on another thread, when the lease of a GPU that is in use here has been lost.
        """
        if not 0 < options.free_below <= 1:
            raise UsageError(f"--free_below is a share of a GPU's memory. Give it like 0.5, not {options.free_below}.")
        self._options, self._allowed = options, gpus.allowed()
        self.members, asked = _members(options.gpus or "auto", self._allowed)
        if asked and nproc not in (None, asked):
            raise UsageError(
                f"--gpus auto:{asked} is for each run, so --nproc cannot be {nproc}. Leave one of them out."
            )
        self.each = asked or nproc or (len(self.members) if alone and options.gpus != "auto" else 1)
        if self.each > len(self.members):
            raise UsageError(f"A run needs {self.each} GPUs, and the pool has {len(self.members)}. Ask for fewer.")
        place = options.leases or os.environ.get("SAMERUN_LEASES") or _LEASES
        self._locks = RedisLocks(place, self._note_loss) if "://" in place else FileLocks(Path(place).expanduser())
        self._held: dict[Gpu, Lock] = {}
        self._runs = Counter[Gpu]()
        self._lost, self._on_loss = set[str](), on_loss
        self._unmeasured = set[Gpu]()
        self._said = -_REPEAT_WAITING

    @property
    def capacity(self) -> int:
        """The runs that fit at once, with those still on GPUs that have been removed."""
        places = len(self.members) * self._options.trials_per_gpu if len(self.members) >= self.each else 0
        return (places + sum(runs for gpu, runs in self._runs.items() if gpu not in self.members)) // self.each

    def try_lease(self) -> Lease | None:
        """All that a run needs or none, because two that each kept a part would wait for each other."""
        chosen: list[Gpu] = []
        busy: list[tuple[Gpu, str | None]] = []
        for gpu in sorted(self.members, key=lambda gpu: self._runs[gpu]):
            if len(chosen) < self.each:
                if (why_not := self._take(gpu)) == "":
                    chosen.append(gpu)
                else:
                    busy.append((gpu, why_not))
        lease = Lease(chosen, [self._held[gpu].descriptor for gpu in chosen])
        if len(chosen) == self.each:
            self._said = -_REPEAT_WAITING
            return lease
        self.release(lease)
        if time.monotonic() - self._said > _REPEAT_WAITING and not self._held:
            self._said = time.monotonic()
            reasons = (f"GPU {gpu.label} {why or f'is leased ({self._holder(gpu)})'}" for gpu, why in busy)
            logger.info("Waiting for %d free GPU(s): %s.", self.each, "; ".join(reasons) or "the pool is too small")
        return None

    def _holder(self, gpu: Gpu) -> str:
        return self._locks.holder(gpu.uuid) or "holder unknown"

    def _take(self, gpu: Gpu) -> str | None:
        """Returns why it could not: None if someone else has the lease, and "" if it could."""
        if gpu not in self._held:
            self._lost.discard(gpu.uuid)
            if (lock := self._locks.acquire(gpu.uuid)) is None:
                return None
            if why_not := self._check_memory(gpu):
                lock.release()
                return why_not
            self._held[gpu] = lock
        if gpu.uuid in self._lost:
            return None
        if self._runs[gpu] >= self._options.trials_per_gpu:
            return "is ours, and busy"
        self._runs[gpu] += 1
        return ""

    def _check_memory(self, gpu: Gpu) -> str:
        """Why it is not free, or "" if it is."""
        try:
            share = gpu.memory_in_use()
        except GpuFault as fault:
            return f"does not answer NVML ({fault})"
        if share is None and gpu not in self._unmeasured:
            self._unmeasured.add(gpu)
            logger.warning("NVML has no memory figures for GPU %s, so it counts as free unless leased.", gpu.label)
        return f"has {share:.0%} of its memory in use" if share and share >= self._options.free_below else ""

    def _note_loss(self, uuid: str, cause: str) -> None:
        label = next(gpu.label for gpu in self._allowed if gpu.uuid == uuid)
        logger.warning("The lease of GPU %s is lost: %s What runs on it saves and stops.", label, cause)
        self._lost.add(uuid)
        self._on_loss()

    def has_lost(self, lease: Lease) -> bool:
        return any(gpu.uuid in self._lost for gpu in lease.gpus)

    def wait_for_lease(self) -> Lease:
        while (lease := self.try_lease()) is None:
            time.sleep(random.uniform(0.05, 0.15))  # uneven, so that two contenders fall out of step
        return lease

    def release(self, lease: Lease) -> None:
        for gpu in lease.gpus:
            self._runs[gpu] -= 1
            if not self._runs[gpu]:
                self._held.pop(gpu).release()

    def change(self, add: Iterable[str], remove: Iterable[str]) -> None:
        """By UUID. A run on a GPU that is removed goes on to its end."""
        add, remove, before = set(add), set(remove), self.members
        self.members = [gpu for gpu in self._allowed if (gpu in before or gpu.uuid in add) and gpu.uuid not in remove]
        for gpu in gpus.installed():
            if gpu.uuid in add and gpu not in self._allowed:
                logger.warning("GPU %s is not added: it is outside this command's CUDA_VISIBLE_DEVICES.", gpu.label)
        if self.members != before:
            logger.info("The pool's GPUs are now: %s.", ", ".join(gpu.label for gpu in self.members) or "none")


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.strip().removesuffix(",").split(",")]


def _members(spec: str, allowed: list[Gpu]) -> tuple[list[Gpu], int | None]:
    """The pool, and the N of "auto:N"."""
    auto = re.fullmatch(r"auto(?::([1-9]\d*))?", spec)
    if not auto and not all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", name) for name in split_names(spec)):
        raise UsageError(f"--gpus cannot be {spec!r}. Give auto:N for any N free GPUs, or a pool like 0,1,3.")
    if not allowed:
        cause = "CUDA_VISIBLE_DEVICES hides them all" if gpus.installed() else "NVML finds none, or no driver"
        raise UsageError(f"--gpus needs GPUs, but {cause}. Leave it out to run on the CPU.")
    if auto:
        return allowed, int(auto[1]) if auto[1] else None
    members = gpus.named(split_names(spec), gpus.installed(), "--gpus")
    if outside := [gpu.label for gpu in members if gpu not in allowed]:
        raise UsageError(
            f"--gpus names GPU {outside[0]}, as nvidia-smi counts, which is outside CUDA_VISIBLE_DEVICES. "
            f"Choose from {', '.join(gpu.label for gpu in allowed)}."
        )
    return members, None
