"""What runs in Ray's own processes: each worker of Ray Train, and the actor that starts them for the command.

Ray Train calls its function on a thread, where no signal arrives. So a worker starts our launcher as a process, as if
it were a pod. This module is sent by value and imports nothing of Samerun, so that it can say where Samerun is missing.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import ray
import ray.train
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

_TICK = 0.2
_STOPPED = 143


@dataclass(frozen=True)
class Orders:
    job: str
    launch: bytes  # a pickled function of a pod's index, count, address and port
    environment: dict[str, str]
    version: str  # of Samerun
    home: str | None  # the checkout that the command imports Samerun from
    folder: Path  # the run's
    probe: Path | None  # a file that every worker must see
    retries: int


@dataclass
class Report:
    """What the workers have told of one job."""

    output: list[tuple[int, bytes]] = field(default_factory=list)  # by descriptor, since the command last asked
    status: int | None = None
    problem: str | None = None
    starts: int = 0
    starts_in_vain: int = 0  # since the last new checkpoint
    checkpoints: list[str] = field(default_factory=list)
    heard_at: float | None = None  # from the first worker, while it trains
    order: str | None = None  # "stop" or "kill"
    has_returned: bool = False  # whether Ray Train is done with it


class Supervisor:
    """An actor on the command's own machine, which outlasts any worker. It carries news and orders between them.

    Ray Train's `fit` waits in here, because a command that exits while a thread of its own does is ended with status 1.
    """

    def __init__(self) -> None:
        self._reports: dict[str, Report] = {}

    def _of(self, job: str) -> Report:
        return self._reports.setdefault(job, Report())

    def start(self, orders: Orders, scaling: Any) -> None:
        arguments = (orders, scaling, ray.get_runtime_context().current_actor, self._of(orders.job))
        threading.Thread(target=_fit, args=arguments, daemon=True).start()

    def refuse(self, job: str, problem: str) -> None:
        report = self._of(job)
        report.status, report.problem = 2, problem

    def may_begin(self, job: str, retries: int) -> bool:
        report = self._of(job)
        if report.status is None and report.order is not None:
            report.status = _STOPPED
        if report.status is None and report.starts_in_vain > retries:
            report.status = 1
            report.problem = (
                f"The run has lost a worker {retries + 1} time(s) without saving a new checkpoint. If it runs out of "
                "memory, ask for more with --mem. Otherwise save more often, or raise --retries."
            )
        if report.status is None:
            report.starts += 1
            report.starts_in_vain += 1
        return report.status is None

    def exchange(
        self, job: str, output: list[tuple[int, bytes]], checkpoints: list[str], status: int | None
    ) -> str | None:
        """Takes the first worker's news, and returns the command's order."""
        report = self._of(job)
        report.output += output
        if report.heard_at is not None and set(checkpoints).difference(report.checkpoints):
            report.starts_in_vain = 1
        report.checkpoints, report.heard_at = checkpoints, time.monotonic() if status is None else None
        if status is not None and (status <= 128 or report.order is not None):
            report.status = status
        return report.order

    def give(self, job: str, order: str) -> None:
        self._of(job).order = order

    def collect(self, job: str) -> dict[str, Any]:
        report = self._of(job)
        # With no worker there is nothing to save, and no reason to wait for one.
        is_idle = report.heard_at is None or time.monotonic() - report.heard_at > 30
        if report.status is None and report.order is not None and is_idle:
            report.status = _STOPPED
        news = {name: getattr(report, name) for name in ("output", "status", "problem", "starts", "has_returned")}
        report.output = []
        return news


def _fit(orders: Orders, scaling: Any, supervisor: Any, report: Report) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="samerun-") as storage:  # Ray Train keeps no checkpoint of ours
            run = ray.train.RunConfig(
                name=f"samerun-{orders.job}",
                storage_path=storage,
                failure_config=ray.train.FailureConfig(max_failures=-1),  # `may_begin` counts them
            )
            DataParallelTrainer(lambda: _work(orders, supervisor), scaling_config=scaling, run_config=run).fit()
    except Exception as error:
        if report.status is None:
            report.problem, report.status = f"Ray Train has failed: {error}", 1
    report.has_returned = True


def _work(orders: Orders, supervisor: Any) -> None:
    """Ray Train starts all workers again if one raises or dies. So only a loss raises, and a failure is reported."""
    context = ray.train.get_context()
    index, environment = context.get_world_rank(), os.environ | orders.environment
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), orders.home]))
    if problem := _problem(orders, environment):
        ray.get(supervisor.refuse.remote(orders.job, problem))
    barrier()  # waits for every worker's look at its machine
    may_begin = index == 0 and ray.get(supervisor.may_begin.remote(orders.job, orders.retries))
    if not (meeting := broadcast_from_rank_zero((ray.util.get_node_ip_address(), _free_port()) if may_begin else ())):
        return
    with tempfile.TemporaryFile() as call, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        pickle.dump((orders.launch, os.getpid(), (index, context.get_world_size(), *meeting)), call)
        call.seek(0)
        launcher = subprocess.Popen(
            [sys.executable, "-m", "framework.cluster.ray_pods"],
            env=environment,
            stdin=call,
            stdout=None if index else out,  # the other workers' output goes to Ray's logs
            stderr=None if index else err,
        )
        try:
            status = _follow(launcher, _Output(out, err), orders, supervisor, is_first=index == 0)
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(5)
        finally:
            launcher.kill()
            launcher.wait()
    if status is not None:
        raise RuntimeError(f"The run has lost a process or a machine, and ended with status {status}.")


class _Output:
    """Reads what a process has added to the files that are its stdout and stderr."""

    def __init__(self, out: IO[bytes], err: IO[bytes]) -> None:
        self._files, self._read = {1: out, 2: err}, {1: 0, 2: 0}

    def read(self) -> list[tuple[int, bytes]]:
        pieces = []
        for descriptor, file in self._files.items():
            while piece := os.pread(file.fileno(), 2**20, self._read[descriptor]):
                self._read[descriptor] += len(piece)
                pieces.append((descriptor, piece))
        return pieces


def _follow(
    launcher: subprocess.Popen[bytes], output: _Output, orders: Orders, supervisor: Any, is_first: bool
) -> int | None:
    """Until the first worker's launcher has ended. There it returns the status, if the run should start again."""
    status, order, was_asked = None, None, False
    while not broadcast_from_rank_zero(status is not None):
        time.sleep(_TICK)
        is_preempted = ray.train.get_preemption_info() is not None  # a collective
        if not is_first:
            continue
        if (status := launcher.poll()) is not None and status < 0:
            status = 128 - status
        checkpoints = [path.name for path in orders.folder.glob("epc*")]
        order = ray.get(supervisor.exchange.remote(orders.job, output.read(), checkpoints, status))
        if order == "kill":
            launcher.kill()
        elif (order == "stop" or is_preempted) and not was_asked:
            launcher.terminate()  # the ranks of all workers then agree on a step to save
            was_asked = True
    return status if status is not None and status > 128 and order is None else None


def _problem(orders: Orders, environment: dict[str, str]) -> str | None:
    host = f"Ray's node {socket.gethostname()} ({ray.util.get_node_ip_address()})"
    command = [sys.executable, "-c", "import framework; print(framework.__version__)"]
    found = subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stdout.strip()
    if found != orders.version:
        has = f"has Samerun {found}" if found else "has no Samerun"
        return f"{host} {has}. Install Samerun {orders.version} on every node, in the environment that Ray runs in."
    deadline = time.monotonic() + 10  # NFS may take a moment, and looks again when the folder is listed
    while orders.probe is not None and not list(orders.probe.parent.glob(orders.probe.name)):
        if time.monotonic() > deadline:
            return (
                f"{host} cannot see {orders.folder}, so the results would be lost there. Use a folder that every "
                "node mounts. For a single run, that is --out_dir. One that trains, and does not evaluate or predict, "
                "can have a checkpoint.mirror instead."
            )
        time.sleep(_TICK)
    return None


def _free_port() -> int:
    with socket.create_server(("", 0)) as unused:
        return int(unused.getsockname()[1])
