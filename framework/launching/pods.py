"""`samerun run` as the command of a pod: meet the job's other pods, start this one's ranks, and end with them all."""

import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType

from framework.distributed.job import describe_job, is_restart
from framework.distributed.launchers import CAUSE_FILE, PodLauncher
from framework.distributed.pods import JOB_ID, Pod
from framework.distributed.signals import signals_to_handle
from framework.errors import Interrupted, RunFailure, UsageError, abridge, exit_status
from framework.launching.devices import plan_processes
from framework.launching.launcher import note_ending, set_environment
from framework.launching.peeking import peek
from framework.launching.pod_links import FirstPod, OtherPod, Outcome
from framework.launching.processes import Share, python_command, run_ranks
from framework.launching.request import LaunchRequest
from framework.run_folder.folder import RunFolder

DEFAULT_TIMEOUT = 600.0  # that of `distributed.timeout`
_QUIET = 3.0  # seconds of waiting that need neither a word nor the config
_LOCK_PATIENCE = 120  # seconds. NFS keeps the lock of a machine that is gone for 90.
_LONGEST_CAUSE = 20_000  # characters


def launch_in_pod(request: LaunchRequest, pod: Pod) -> int:
    """Returns the exit status, which is the same in every pod."""
    request.check()
    count, device = plan_processes(request.nproc or pod.nproc, request.device)
    request = replace(request, device=device)
    command = python_command("framework.launching.worker:run_rank", request.to_json())
    return run_pod(pod, command, count, request.folder, lambda: _timeout_of(request))


def run_pod(
    pod: Pod,
    command: Sequence[str],
    count: int,
    folder: RunFolder | None = None,
    read_timeout: Callable[[], float] = lambda: DEFAULT_TIMEOUT,
    if_killed: int = 1,
) -> int:
    """Run `count` ranks as this pod's share of the job. Returns the job's status: `if_killed` after a rank's death."""
    set_environment()
    for number in signals_to_handle():
        signal.signal(number, _quit)  # the first process of a container is deaf to a signal that has no handler
    pods = (OtherPod if pod.index else FirstPod)(pod, count, _Patience(pod, read_timeout).check)
    try:
        if folder is not None and pod.index == 0 and pod.job_id:
            _take_over(folder, pod.job_id)
    except (UsageError, RunFailure) as error:
        pods.agree(Outcome(0, exit_status(error), str(error)))
        raise
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        cause_file = Path(scratch, "cause")
        environment = {name: os.environ.get(name, value) for name, value in pod.defaults.items()}
        environment |= {CAUSE_FILE: str(cause_file), JOB_ID: pod.job_id or ""}
        if pod.count > 1:
            environment |= {"MASTER_ADDR": pods.store_address, "MASTER_PORT": str(pods.store_port)}
        ending = run_ranks(command, count, share=Share(pod.index, pod.count, environment, pods.is_called_off))
        reported = cause_file.read_text(encoding="utf-8")[-_LONGEST_CAUSE:] if cause_file.exists() else None
    own = Outcome(pod.index, ending.status, reported if ending.status in (1, 2) else None)
    if ending.unreported:
        own = Outcome(pod.index, if_killed, ending.unreported)
    outcome = pods.agree(own)
    if outcome.pod != pod.index and outcome.cause is not None:
        ending = replace(ending, unreported=f"The job ends because of {pod.name(outcome.pod)}. {outcome.cause}")
    ending = replace(ending, status=outcome.status)
    if ending.status != 0 and folder is not None and pod.index == 0:
        note_ending(folder, ending)
    elif ending.unreported:
        print(f"error: {ending.unreported}", file=sys.stderr)
    return ending.status


def _quit(number: int, _: FrameType | None) -> None:
    raise Interrupted(number)


def _take_over(folder: RunFolder, job_id: str) -> None:
    """From this job's earlier pod, which may still hold the folder. That is no mistake, which would end the job."""
    job, deadline = describe_job([PodLauncher.restart_id_of(job_id)]), time.monotonic() + _LOCK_PATIENCE

    def is_ours(run: RunFolder) -> bool:
        return is_restart(job, run.read_record().get("job", {}))

    if folder.read_record() and not is_ours(folder):
        for attempt in filter(is_ours, map(RunFolder, folder.path.glob("attempts/*/"))):
            raise UsageError(  # or two jobs would take turns in starting afresh
                f"Another launch has taken {folder.path} while this job was stopped, and has moved this job's run to "
                f"{attempt.path}. To go on with that, give it to --resume_from, with an --out_dir of its own."
            )
    elif folder.is_held(without_locks=False):
        print(f"Waiting until an earlier pod of this job lets go of {folder.path}.", file=sys.stderr, flush=True)
        while folder.is_held(without_locks=False):
            if time.monotonic() > deadline:
                raise RunFailure(f"An earlier pod of this job still holds {folder.path}. End it, and start again.")
            time.sleep(0.2)


class _Patience:
    """Says which pods are missing, and gives up on them after `distributed.timeout`."""

    def __init__(self, pod: Pod, read_timeout: Callable[[], float]) -> None:
        self._pod, self._read_timeout, self._began = pod, read_timeout, time.monotonic()
        self._timeout, self._announced = math.inf, list[int]()

    def check(self, missing: list[int]) -> None:
        pod, waited = self._pod, time.monotonic() - self._began
        if waited < _QUIET:
            return
        names = abridge(map(pod.name, missing), 8)
        if waited > self._timeout:
            where = f" It should listen at {pod.address}, on port {pod.port}." if missing == [0] else ""
            raise RunFailure(
                f"The job's {names} did not come within {self._timeout:g} s.{where} Look for a pod that is pending or "
                "has failed, or raise distributed.timeout."
            )
        if missing != self._announced:
            print(f"Waiting for {names}.", file=sys.stderr, flush=True)
            self._announced = missing
        if self._timeout == math.inf:
            self._timeout = self._read_timeout()


def _timeout_of(request: LaunchRequest) -> float:
    with suppress(UsageError):  # the ranks report that, unless the config failed only because this was no rank
        return peek(request).timeout
    return DEFAULT_TIMEOUT
