"""Sending jobs to Slurm through submitit, and following them with squeue, because many clusters have no sacct."""

import functools
import hashlib
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework.cluster.interface import Cluster, checkout
from framework.cluster.pickled_call import PickledCall
from framework.cluster.slurm_task import EXIT_STATUS, LOGS, supervise
from framework.errors import RunFailure, UsageError, import_extra
from framework.launching.devices import plan_processes
from framework.launching.launcher import launch
from framework.launching.request import LaunchRequest

_OURS = ("signal", "output", "error", "array", "ntasks", "ntasks-per-node", "nodes", "time", "no-requeue", "wait")
_GRACE = 120  # seconds
_PAUSE, _SHORT_PAUSE = 10.0, 0.5  # between questions to squeue, and while a job is known to be ending


@dataclass(frozen=True)
class SlurmSettings(Cluster):
    time: str | int | None = None
    partition: str | None = None
    grace: int | None = None
    sbatch: Mapping[str, Any] = field(default_factory=dict)  # True stands for an option without a value
    setup: Sequence[str] = ()

    def submit(self, request: LaunchRequest) -> int:
        request.check()
        plan_processes(request.nproc, "cpu")  # checks its range
        queue, folder = SlurmQueue(self, request.nproc), request.folder.path
        # Slurm starts the processes, so one that finds itself alone starts no others.
        work = functools.partial(launch, replace(request, nproc=1))
        job = queue.submit(PickledCall.pack(work, None), folder, request.config.names["config"], {})
        print(f"Submitted job {job}. Its output goes to {folder / LOGS / f'{job}_0_log.out'}")
        return 0

    def queue(self, nproc: int | None, device: str | None) -> "SlurmQueue":
        return SlurmQueue(self, nproc, device)

    def options(self, nproc: int | None, device: str | None = None) -> dict[str, Any]:
        """sbatch's."""
        limit = None if self.time is None else _minutes(str(self.time))
        grace = self.grace or min(_GRACE, (limit or _GRACE) * 60 // 4)
        if limit is not None and grace >= limit * 60:
            raise UsageError(f"--grace is {grace} s, which leaves none of the job's {limit} min to train in. Lower it.")
        others = {name.lstrip("-").replace("_", "-"): value for name, value in self.sbatch.items()}
        options = {
            "nodes": self.nodes,
            "ntasks-per-node": self.processes_per_node(nproc),
            "gres": self.gpus_per_node and ":".join(filter(None, ["gpu", self.gpu_type, str(self.gpus_per_node)])),
            "cpus-per-task": self.cpus,
            "mem": self.mem,
            "time": limit,
            "partition": self.partition,
            "signal": f"USR1@{grace}",
            "requeue": True,
        }
        for name, value in (options := {name: value for name, value in options.items() if value} | others).items():
            if name in others and name in _OURS:
                raise UsageError(f"--sbatch cannot set {name}. Samerun does, or has a flag for it: see --help.")
            if not re.fullmatch(r"[a-z][a-z-]+", name) or not str(value).isprintable():
                raise UsageError(f"{name}={value!r} is not an option of sbatch. Give its long name, like account=lab.")
        self.check_gpus(nproc, device, _gpus_per_node(options))
        return options


def _gpus_per_node(options: Mapping[str, Any]) -> int:
    """By whichever of sbatch's options asks for them. Each is a list like "a100:2,v100:1"."""

    def count(entries: Iterable[str]) -> int:
        return sum(int(last) if (last := entry.rpartition(":")[2]).isdecimal() else 1 for entry in entries if entry)

    gres, each, in_all = (str(options.get(name, "")).split(",") for name in ("gres", "gpus-per-node", "gpus"))
    gres = [entry for entry in gres if entry.partition(":")[0] == "gpu"]
    return count(gres) or count(each) or math.ceil(count(in_all) / int(options.get("nodes", 1)))


def _minutes(limit: str) -> int:
    """From one of Slurm's forms, or like "2h"."""
    units = {"": 1, "min": 1, "h": 60, "d": 1440}
    minutes = 0
    if match := re.fullmatch(r"(\d+) ?(min|h|d|)", limit):
        minutes = int(match[1]) * units[match[2]]
    elif match := re.fullmatch(r"(\d+):(\d+)", limit):
        raise UsageError(f"To Slurm, --time {limit} is minutes and seconds. Write {limit}:00 for hours, or 0:{limit}.")
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", limit):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        minutes += days * 1440 + hours * 60 - (-seconds // 60)
    if not minutes:
        raise UsageError(f"--time cannot be {limit!r}. Give it like 90min, 12h, 4:00:00 or 2-00:00:00.")
    return minutes


class SlurmQueue:
    capacity = 8

    def __init__(self, settings: SlurmSettings, nproc: int | None, device: str | None = None) -> None:
        self._settings, self._options = settings, settings.options(nproc, device)
        if shutil.which("sbatch") is None or shutil.which("srun") is None:
            raise UsageError("Slurm's sbatch and srun are not on the PATH. Run this on the cluster's login node.")
        self._submitit = import_extra("submitit", "submitit", "Submitting to Slurm")
        self._listed: dict[str, str] = {}  # names by job id
        self._asked = -_PAUSE

    def submit(self, call: PickledCall, folder: Path, name: str, environment: Mapping[str, str]) -> str:
        """Returns the job's id."""
        setup = [*self._settings.setup, *(f"export {key}={shlex.quote(value)}" for key, value in environment.items())]
        if home := checkout():
            setup.append(f"export PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{shlex.quote(home)}")
        executor = self._submitit.SlurmExecutor(folder / LOGS)
        executor.update_parameters(
            **dict.fromkeys(("job_name", "time", "wckey")),  # none of submitit's own defaults
            nodes=self._settings.nodes,
            additional_parameters={"job-name": name} | self._options,
            setup=setup,
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={self._settings.cpus}"] if self._settings.cpus else [],  # not always inherited
        )
        try:
            job = executor.submit(supervise, call, folder)
        except self._submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refuses the job. Correct its settings.\n{str(error).strip()}") from None
        job.paths.submitted_pickle.chmod(0o600)  # it holds the --set values, with any secret among them
        job_id = str(job.job_id)
        self._listed[job_id] = name
        return job_id

    def follow(self, call: PickledCall, folder: Path, environment: Mapping[str, str]) -> "SlurmJob":
        """The folder's job. Jobs outlive the command that sent them, so there may be one already, known by its name."""
        if "job-name" in self._options:
            raise UsageError("A study finds its jobs by their names, so --sbatch cannot set job-name. Leave it out.")
        name = f"{folder.name}-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:10]}"
        job_id = next((job_id for job_id, listed in self.listing(_SHORT_PAUSE).items() if listed == name), None)
        if job_id is None and not (folder / LOGS / EXIT_STATUS).exists():
            job_id = self.submit(call, folder, name, environment)
        return SlurmJob(self, job_id, folder / LOGS / EXIT_STATUS)

    def listing(self, age: float) -> dict[str, str]:
        """At most `age` seconds old."""
        if time.monotonic() - self._asked > age:
            command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %j"]
            answer = subprocess.run(command, capture_output=True, text=True, check=False)
            self._asked = time.monotonic()
            if answer.returncode:
                raise RunFailure(f"Slurm does not answer: {answer.stderr.strip()}\nRun the same command again later.")
            self._listed = dict(line.partition(" ")[::2] for line in answer.stdout.splitlines())
        return self._listed


class SlurmJob:
    def __init__(self, queue: SlurmQueue, job_id: str | None, status_file: Path) -> None:
        self._queue, self._id, self._status_file, self._cancelled = queue, job_id, status_file, False

    def poll(self) -> int | None:
        ending = self._cancelled or self._status_file.exists()
        with suppress(RunFailure):  # the controller is busy or restarting, and the job goes on
            if self._id not in self._queue.listing(_SHORT_PAUSE if ending else _PAUSE):
                return self._take_status()
        return None

    def _take_status(self) -> int:
        for file in self._status_file.parent.glob(f"{EXIT_STATUS}*"):  # a listing, so that NFS looks again
            status = int(file.read_text())
            file.unlink()
            return status
        return 128 + signal.SIGTERM

    def stop(self) -> None:
        self._cancelled = True
        if self._id is not None:
            subprocess.run(["scancel", "--quiet", self._id], check=False)

    def close(self) -> None:
        """It goes on, for the next command to find."""
