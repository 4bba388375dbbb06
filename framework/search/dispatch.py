"""The loop of every search: start work while there is some and hardware for it, watch it, and stop in good order."""

import logging
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from framework.cluster.executors import OUTPUT, Executor, Job
from framework.cluster.interface import Process
from framework.cluster.leases import Lease
from framework.cluster.slurm_task import LOGS
from framework.distributed.launchers import current_launcher
from framework.distributed.signals import StopRequest
from framework.errors import Interrupted, RunFailure
from framework.launching.launcher import launch
from framework.launching.request import LaunchRequest
from framework.report.failures import exception_in, read_end

logger = logging.getLogger(__name__)

MOST_RESTARTS = 2  # of a job that a signal from elsewhere has ended
_TICK, _IDLE = 0.01, 0.2  # seconds between looks at the jobs, and between questions that were answered no


class ClaimLost(Exception):
    """From a work item that another command has taken over. Its job must write no more, and gets no time to save."""


class WorkItem(Protocol):
    """A job that has been claimed, and what to do while it runs and when it ends."""

    job: Job

    def should_stop(self) -> bool:
        """Asked all the time while it runs."""

    def end(self, status: int, stopped: bool) -> None:
        """`stopped` is whether it was asked to. It may have finished all the same."""


class WorkSource(Protocol):
    """A search, as the loop that runs its jobs sees it."""

    def has_work(self) -> bool:
        """Whether it is worth getting hardware."""

    def claim(self) -> WorkItem | None: ...

    def is_done(self) -> bool:
        """Asked while nothing runs here and there is no work. False waits for other commands."""

    def refresh(self) -> None:
        """Called all the time."""


@dataclass
class _Running:
    """A work item with the process and the hardware that it has."""

    item: WorkItem
    process: Process
    lease: Lease
    undo: ExitStack
    stopped: bool = False


def dispatch(source: WorkSource, executor: Executor) -> None:
    """After a signal, or a RunFailure from an item's end, the jobs save and stop before it is raised."""
    running: list[_Running] = []
    failures: list[RunFailure] = []
    next_try, announced = 0.0, False
    with StopRequest() as stop, _abandoning(running):
        while running or not (stop.signal or failures):
            if stop.signal and not announced:
                logger.info("Stopping: %d run(s) save first. Ctrl-C again quits at once.", len(running))
                announced = True
            source.refresh()
            for one in list(running):
                if (status := one.process.poll()) is not None:
                    running.remove(one)
                    one.undo.close()
                    next_try = 0
                    try:
                        one.item.end(status, one.stopped or bool(stop.signal))
                    except RunFailure as failure:
                        failures.append(failure)
                    continue
                try:
                    must_stop = one.item.should_stop() or executor.has_lost(one.lease)
                except ClaimLost:
                    running.remove(one)
                    one.undo.close()  # not stop(): a Slurm job goes on, for the other command to follow
                    continue
                if (must_stop or stop.signal or failures) and not one.stopped:
                    one.stopped = True
                    one.process.stop()
            if not (stop.signal or failures) and len(running) < executor.workers and time.monotonic() >= next_try:
                if source.has_work():
                    if started := _start(source, executor):
                        running.append(started)
                        continue
                elif not running and source.is_done():
                    return
                next_try = time.monotonic() + _IDLE * random.uniform(0.5, 1)  # uneven, so contenders fall out of step
            time.sleep(_TICK)
    raise Interrupted(stop.signal) if stop.signal else failures[0]


@contextmanager
def _abandoning(running: list[_Running]) -> Iterator[None]:
    try:
        yield
    finally:
        for one in running:
            one.undo.close()


def _start(source: WorkSource, executor: Executor) -> _Running | None:
    with ExitStack() as undo:
        if (lease := executor.reserve(undo)) is None or (item := source.claim()) is None:
            return None
        process = executor.start(item.job, lease)
        undo.callback(process.close)
        return _Running(item, process, lease, undo.pop_all())


def train(request: LaunchRequest) -> int:
    """A job's work. The run of a command that has just been killed may take a moment to follow it."""
    while not current_launcher().started_us and request.folder.is_held(without_locks=False):
        time.sleep(0.05)
    return launch(request, as_job=True)


def failure_reason(folder: Path, status: int) -> str:
    """Why a job failed, in a line."""
    if (folder / LOGS).exists() and not (folder / OUTPUT).exists():
        return f"Its Slurm job ended before the run began. Slurm's own output is in {folder / LOGS}."
    if status > 128:
        return f"It was ended by signal {status - 128}."
    output = read_end(folder / OUTPUT)
    report = output.rpartition("error: ")[2].strip().splitlines() or [f"It ended with status {status}."]
    return exception_in(report) or (report[0] if "error: " in output else report[-1])


class Throttle:
    """Lets something happen at most every so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._next = seconds, 0.0

    def is_due(self) -> bool:
        if due := time.monotonic() >= self._next:
            self._next = time.monotonic() + self._seconds
        return due
