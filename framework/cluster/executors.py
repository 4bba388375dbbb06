"""Running jobs: on this machine, with leased GPUs if it has any, or on a cluster."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from framework.cluster import fork_server, gpus
from framework.cluster.interface import Cluster, Process, Queue
from framework.cluster.leases import GpuOptions, GpuPool, Lease
from framework.cluster.pickled_call import PickledCall
from framework.cluster.slurm import SlurmSettings
from framework.errors import UsageError, suggest
from framework.launching.devices import plan_processes, share_of_cores

OUTPUT = "output.txt"
MOST_WORKERS = 1024
_EXECUTORS = ("local", "slurm", "ray", "auto")


@dataclass(frozen=True)
class Job:
    work: Callable[[], int]  # returns the exit status
    folder: Path
    threads: int | None = None  # for each process. None is a fair share of the cores.


class Executor:
    """Runs `workers` jobs at once, each with `nproc` processes."""

    def __init__(self, nproc: int, workers: int | None, pool: GpuPool | None, queue: Queue | None) -> None:
        self.nproc, self._workers, self.pool, self._queue = nproc, workers, pool, queue

    @property
    def workers(self) -> int:
        return self._workers or (
            max(self.pool.capacity, 1) if self.pool else self._queue.capacity if self._queue else 1
        )

    @property
    def on_cluster(self) -> bool:
        return self._queue is not None

    def reserve(self, undo: ExitStack) -> Lease | None:
        """Hardware for one job, until `undo` is closed. None if there is none now."""
        if self.pool is None:
            return Lease([], [])
        if lease := self.pool.try_lease():
            undo.callback(self.pool.release, lease)
        return lease

    def has_lost(self, lease: Lease) -> bool:
        return self.pool is not None and self.pool.has_lost(lease)

    def start(self, job: Job, lease: Lease) -> Process:
        job.folder.mkdir(parents=True, exist_ok=True)
        call = PickledCall.pack(job.work, job.folder / OUTPUT)
        fixed = {"OMP_NUM_THREADS": str(job.threads)} if job.threads else {}
        if self._queue is not None:
            return self._queue.follow(call, job.folder, fixed)
        environment = {"OMP_NUM_THREADS": str(share_of_cores(self.workers * self.nproc)), **os.environ}
        return fork_server.Child(call, environment | fixed | lease.environment, lease.descriptors)


@dataclass(frozen=True)
class Hardware:
    """What the user asked for."""

    executor: str = "local"
    workers: int | None = None
    gpus: GpuOptions = GpuOptions()  # noqa: RUF009
    cluster: Cluster = SlurmSettings()  # noqa: RUF009  # Ray's settings with that executor

    def build(self, nproc: int | None, device: str | None) -> Executor:
        if self.workers is not None and not 1 <= self.workers <= MOST_WORKERS:
            raise UsageError(f"The number of workers should be from 1 to {MOST_WORKERS}, not {self.workers}.")
        if self.executor not in _EXECUTORS:
            raise UsageError(f"There is no executor {self.executor!r}. {suggest(self.executor, _EXECUTORS)}")
        if self.executor in ("slurm", "ray") or (self.executor == "auto" and shutil.which("sbatch")):
            if self.gpus.gpus and self.executor != "auto":
                system = self.executor.capitalize()
                raise UsageError(f"{system} chooses the GPUs, so --gpus does not apply. Ask for --gpus_per_node N.")
            processes = self.cluster.nodes * self.cluster.processes_per_node(nproc)
            return Executor(processes, self.workers, None, self.cluster.queue(nproc, device))
        if self.executor == "local" and self.cluster != SlurmSettings():
            raise UsageError("A cluster's settings need --executor slurm, ray or auto. Add one of them.")
        if self.gpus.gpus and device == "cpu":
            raise UsageError("--gpus and --device cpu contradict each other. Leave one of them out.")
        plan_processes(nproc, "cpu")  # checks its range
        if self.gpus.gpus or (device != "cpu" and gpus.allowed()):
            pool = GpuPool(self.gpus, nproc)
            return Executor(pool.each, self.workers, pool, None)
        return Executor(nproc or 1, self.workers, None, None)
