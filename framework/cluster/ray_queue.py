"""Sending runs to a Ray cluster through Ray Train, and following them."""

import functools
import logging
import math
import os
import pickle
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from framework import __version__
from framework.cluster import ray_workers
from framework.cluster.interface import mebibytes, variables
from framework.cluster.pickled_call import PickledCall
from framework.cluster.ray_pods import Launch, SearchJob, ShippedRun
from framework.errors import RunFailure, UsageError

if TYPE_CHECKING:
    from framework.cluster.ray import RaySettings

logger = logging.getLogger(__name__)

_PAUSE = 0.1  # seconds between questions to the mailbox
_QUIET = 20  # seconds that workers may take to start before the user is told
_LINGER = 10  # seconds for Ray Train to record the end of a run
_GONE = "The Ray cluster no longer answers. Once it is back, the same command goes on."


class RayQueue:
    """A worker of Ray Train stands for a node: it holds that node's GPUs, and starts a rank for each."""

    def __init__(self, settings: "RaySettings", nproc: int | None, device: str | None) -> None:
        settings.check_gpus(nproc, device, settings.gpus_per_node)
        self._settings, self._nproc, threads = settings, settings.processes_per_node(nproc), settings.cpus or 1
        self._environment = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"} | variables(settings.env)
        if settings.device(device) == "cpu":
            self._environment["CUDA_VISIBLE_DEVICES"] = ""
        memory = mebibytes(settings.mem, "--mem") * 2**20 if settings.mem else 0
        asked = {"CPU": threads * self._nproc, "GPU": settings.gpus_per_node, "memory": memory}
        self._resources = {name: amount for name, amount in asked.items() if amount}
        self._mailbox = _connect(settings.address or os.environ.get("RAY_ADDRESS") or "auto")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers = sum(min(has.get(name, 0) // amount for name, amount in self._resources.items()) for has in nodes)
        self.capacity = max(int(workers) // settings.nodes, 1)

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
            home=str(Path(__file__).parents[2]),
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
        return RayJob(orders, scaling, self._mailbox, log)


class RayJob:
    """One run of Ray Train, which starts its workers again whenever one is lost."""

    def __init__(self, orders: ray_workers.Orders, scaling: Any, mailbox: Any, log: Path | None) -> None:
        """The first worker's output goes to `log`, or else becomes this process's."""
        self._orders, self._scaling, self._mailbox, self._log = orders, scaling, mailbox, log
        self._began = self._asked = time.monotonic()
        self._starts, self._has_said_it_waits, self._ends_by = 0, False, math.inf
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._fit, name="ray train", daemon=True)
        self._thread.start()

    def _fit(self) -> None:
        orders, mailbox = self._orders, self._mailbox
        try:
            with tempfile.TemporaryDirectory(prefix="samerun-") as storage:  # Ray Train keeps no checkpoint of ours
                run = ray.train.RunConfig(
                    name=f"samerun-{orders.job}",
                    storage_path=storage,
                    failure_config=ray.train.FailureConfig(max_failures=-1),  # the mailbox counts them
                )
                work = functools.partial(ray_workers.work, orders, mailbox)
                DataParallelTrainer(lambda: work(), scaling_config=self._scaling, run_config=run).fit()
        except Exception as error:
            self._failure = error

    def poll(self) -> int | None:
        if time.monotonic() - self._asked < _PAUSE:
            return None
        has_returned = not self._thread.is_alive()
        try:
            news, self._asked = ray.get(self._mailbox.collect.remote(self._orders.job)), time.monotonic()
        except ray.exceptions.RayError:
            raise RunFailure(_GONE) from None
        for descriptor, output in news["output"]:
            self._write(descriptor, output)
        self._announce(news["starts"])
        if news["status"] is not None:  # Ray Train may be waiting for workers that would have nothing left to do
            self._ends_by = min(self._ends_by, self._asked + (_LINGER if news["starts"] else 0))
        if not (has_returned or self._asked >= self._ends_by):
            return None
        if problem := news["problem"] or (news["status"] is None and f"Ray Train has failed: {self._failure}"):
            self._write(2, f"error: {problem}\n".encode())
        return 1 if news["status"] is None else int(news["status"])

    def _write(self, descriptor: int, output: bytes) -> None:
        with self._log.open("ab") if self._log else os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(output)

    def _announce(self, starts: int) -> None:
        name = self._orders.folder.name
        if starts > max(self._starts, 1):
            logger.info("%s has lost a worker. Ray has started its workers again.", name)
        self._starts = starts
        if not (starts or self._has_said_it_waits) and time.monotonic() - self._began > _QUIET:
            self._has_said_it_waits, each, free = True, self._scaling.resources_per_worker, ray.available_resources()
            logger.info(
                "%s waits for %d worker(s), each on one node with %s. The cluster has %s free.",
                *(name, self._scaling.num_workers, _amounts(each, each), _amounts(each, free)),
            )

    def stop(self) -> None:
        self._mailbox.give.remote(self._orders.job, "stop")

    def close(self) -> None:
        if self._thread.is_alive():
            self._mailbox.give.remote(self._orders.job, "kill")
        if self._orders.probe is not None:
            self._orders.probe.unlink(missing_ok=True)


def _amounts(names: Mapping[str, float], amounts: Mapping[str, float]) -> str:
    values = {name: amounts.get(name, 0) for name in names}
    return ", ".join(f"{v / 2**30:.3g} GiB" if name == "memory" else f"{v:g} {name}" for name, v in values.items())


def _create_probe(folder: Path, job: str) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (probe := folder / f".probe-{job}").touch()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another --out_dir.") from None
    return probe


def _connect(address: str) -> Any:
    """Returns a new mailbox. A script may have connected already."""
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
    return ray.remote(ray_workers.Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()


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
