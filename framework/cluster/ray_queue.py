"""Sending runs to a Ray cluster through Ray Train, and following them."""

import logging
import math
import os
import pickle
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from framework import __version__
from framework.cluster import ray_workers
from framework.cluster.interface import checkout, mebibytes, variables
from framework.cluster.pickled_call import PickledCall
from framework.cluster.ray_pods import Launch, SearchJob, ShippedRun
from framework.errors import RunFailure, UsageError

if TYPE_CHECKING:
    from framework.cluster.ray import RaySettings

logger = logging.getLogger(__name__)

_OF_TRACKERS = ("MLFLOW_", "WANDB_")  # without these, a run would be logged to some other place
_PAUSE = 0.1  # seconds between questions to the supervisor
_QUIET = 60  # seconds that workers may take to start before the user is told
_LINGER = 10  # seconds for Ray Train to record the end of a run
_GONE = "The Ray cluster no longer answers. Once it is back, the same command goes on."


class RayQueue:
    """A worker of Ray Train stands for a node: it holds that node's GPUs, and starts a rank for each."""

    def __init__(self, settings: "RaySettings", nproc: int | None, device: str | None) -> None:
        settings.check_gpus(nproc, device, settings.gpus_per_node)
        self._settings, self._nproc, threads = settings, settings.processes_per_node(nproc), settings.cpus or 1
        self._environment = {name: value for name, value in os.environ.items() if name.startswith(_OF_TRACKERS)}
        self._environment.pop("WANDB_SERVICE", None)  # a socket of this machine
        self._environment |= {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"} | variables(settings.env)
        if settings.device(device) == "cpu":
            self._environment["CUDA_VISIBLE_DEVICES"] = ""
        memory = mebibytes(settings.mem, "--mem") * 2**20 if settings.mem else 0
        asked = {"CPU": threads * self._nproc, "GPU": settings.gpus_per_node, "memory": memory}
        self._resources = {name: amount for name, amount in asked.items() if amount}
        self._supervisor = _connect(settings.address or os.environ.get("RAY_ADDRESS") or "auto")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        nodes = [has for has in nodes if not settings.gpu_type or f"accelerator_type:{settings.gpu_type}" in has]
        workers = sum(min(has.get(name, 0) // amount for name, amount in self._resources.items()) for has in nodes)
        self.capacity = max(int(workers) // settings.nodes, 1)
        if workers < settings.nodes:  # no mistake, because many clusters grow on demand
            print(
                f"A run needs {settings.nodes} worker(s), each on one node with "
                f"{_describe(self._resources, settings.gpu_type)}. The cluster's nodes have room for {workers:g}, so "
                "it waits until the cluster grows.",
                file=sys.stderr,
            )

    def follow(self, call: PickledCall, folder: Path, environment: Mapping[str, str]) -> "RayJob":
        return self.start(SearchJob(call), folder, environment, needs_folder=True, log=call.output)

    def start(
        self,
        work: ShippedRun | SearchJob,
        folder: Path,
        environment: Mapping[str, str],
        needs_folder: bool,
        log: Path | None = None,
    ) -> "RayJob":
        job, settings, folder = uuid.uuid4().hex[:12], self._settings, folder.absolute()
        orders = ray_workers.Orders(
            job=job,
            launch=pickle.dumps(Launch(job, work, self._nproc, folder)),
            environment=self._environment | dict(environment),
            version=__version__,
            home=checkout(),
            folder=folder,
            probe=_create_probe(folder, job) if needs_folder else None,
            retries=settings.retries,
        )
        scaling = ray.train.ScalingConfig(
            num_workers=settings.nodes,
            use_gpu=bool(settings.gpus_per_node),
            resources_per_worker=self._resources,
            accelerator_type=settings.gpu_type,
            placement_strategy="SPREAD" if settings.nodes > 1 else "PACK",
        )
        return RayJob(orders, scaling, self._supervisor, log)


class RayJob:
    """One run of Ray Train, which starts its workers again whenever one is lost."""

    def __init__(self, orders: ray_workers.Orders, scaling: Any, supervisor: Any, log: Path | None) -> None:
        """The first worker's output goes to `log`, or else becomes this process's."""
        self._orders, self._supervisor, self._log = orders, supervisor, log
        self._began = self._asked = time.monotonic()
        self._starts, self._has_said_it_waits, self._ends_by = 0, False, math.inf
        self._has_ended = False
        supervisor.start.remote(orders, scaling)

    def poll(self) -> int | None:
        if time.monotonic() - self._asked < _PAUSE:
            return None
        try:
            news, self._asked = ray.get(self._supervisor.collect.remote(self._orders.job)), time.monotonic()
        except ray.exceptions.RayError:
            raise RunFailure(_GONE) from None
        for descriptor, output in news["output"]:
            self._write(descriptor, output)
        self._announce(news["starts"])
        if news["status"] is None:
            return None
        # Ray Train may be waiting for workers that would have nothing left to do.
        self._ends_by = min(self._ends_by, self._asked + (_LINGER if news["starts"] else 0))
        if not (news["has_returned"] or self._asked >= self._ends_by):
            return None
        if news["problem"]:
            self._write(2, f"error: {news['problem']}\n".encode())
        self._has_ended = True
        return int(news["status"])

    def _write(self, descriptor: int, output: bytes) -> None:
        with self._log.open("ab") if self._log else os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(output)

    def _announce(self, starts: int) -> None:
        name = self._orders.folder.name
        if starts > max(self._starts, 1):
            logger.info("%s has lost a worker. Ray has started its workers again.", name)
        self._starts = starts
        if not (starts or self._has_said_it_waits) and time.monotonic() - self._began > _QUIET:
            self._has_said_it_waits = True
            logger.info("%s is still waiting for Ray to start its workers. `ray status` shows what is in use.", name)

    def stop(self) -> None:
        self._supervisor.give.remote(self._orders.job, "stop")

    def close(self) -> None:
        if not self._has_ended:
            self._supervisor.give.remote(self._orders.job, "kill")
        if self._orders.probe is not None:
            self._orders.probe.unlink(missing_ok=True)


def _describe(resources: Mapping[str, float], gpu_type: str | None) -> str:
    words = [
        f"{n / 2**30:.3g} GiB of memory" if name == "memory" else f"{n} {name}(s)" for name, n in resources.items()
    ]
    return ", ".join(words) + (f", and GPUs of the type {gpu_type!r}" if gpu_type else "")


def _create_probe(folder: Path, job: str) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (probe := folder / f".probe-{job}").touch()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another --out_dir.") from None
    return probe


def _connect(address: str) -> Any:
    """Returns a new supervisor. A script may have connected already."""
    if not ray.is_initialized():
        _check_address(address)
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UsageError(
                f"There is no Ray cluster to join at {address!r}. Run this on one of its nodes, such as the head, or "
                f"start one with `ray start --head`.\nRay says: {error}"
            ) from None
    ray.cloudpickle.register_pickle_by_value(ray_workers)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(ray_workers.Supervisor).options(num_cpus=0, scheduling_strategy=here).remote()


def _check_address(address: str) -> None:
    """Ray would try an address for minutes, and Ray Train does not work through Ray's client."""
    if "://" in address:
        raise UsageError(
            "This command must run on a node of the Ray cluster, and --address be like 10.0.0.1:6379. From elsewhere, "
            "put `ray job submit --address URL --working-dir . --` in front of it."
        )
    host, _, port = address.rpartition(":")
    with suppress(OSError, OverflowError, ValueError):
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        return
    raise UsageError(f"No Ray cluster answers at {address!r}. Give --address the head's host and port, like head:6379.")
