"""Who started this process: a class for each launcher, with all that depends on it. Does not import torch."""

import functools
import os
import re
import signal
import socket
import subprocess
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from framework.distributed.pods import JOB_ID
from framework.errors import exit_status

# Set by our launcher for its ranks: the file through which they find each other. A file, so no port can collide.
STORE_FILE = "SAMERUN_STORE_FILE"
# Set by our launcher in a pod: the file in which a rank leaves the cause of a failure, for the other pods to show.
CAUSE_FILE = "SAMERUN_CAUSE_FILE"


@dataclass(frozen=True)
class Placement:
    """A process's rank and the number of ranks, in its job and on its host."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def as_environment(self) -> dict[str, str]:
        """The variables that torchrun sets, which user code reads."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
        }


@dataclass
class Launcher:
    """What depends on who started this process, with the answers for one that was started on its own."""

    place: Placement
    name = ""
    started_us = False
    takes_nproc = True  # or else the launcher's own options decide the number of ranks
    handles_signals = False  # it passes them on to its ranks, and reports those that they kill
    may_span_hosts = False
    tells_local_rank = True  # or else the ranks must count those on their host
    may_isolate_gpus = False  # as --gpus-per-task does, so a rank that sees a single GPU has it to itself
    peer_access_advice = ""  # for when NCCL cannot connect the GPUs

    def prepare_store(self) -> str | None:
        """The file in which the ranks meet. Or None, once MASTER_ADDR and MASTER_PORT say where they do."""

    def export_placement(self) -> None:
        """Set torchrun's variables for user code, where the launcher has others."""

    def agent(self) -> int | None:
        """The process that this one must not outlive, unless the launcher sees to that."""

    def restart_id(self) -> str | None:
        """What stays the same when the launcher restarts this rank."""

    def exit_status(self, error: BaseException) -> int:
        return exit_status(error)

    def note_failure(self, account: str) -> None:
        """Pass on the first cause, which this rank has reported."""

    def note_success(self) -> None:
        """All results are safe, and this rank has only to exit."""


class OwnLauncher(Launcher):
    """Ours, which starts all ranks on one host."""

    name = "samerun"
    started_us = handles_signals = True

    def prepare_store(self) -> str | None:
        return os.environ[STORE_FILE]


class PodLauncher(OwnLauncher):
    """Ours in a pod, which starts that pod's share of the ranks."""

    may_span_hosts = True

    def prepare_store(self) -> str | None:
        return super().prepare_store() if self.place.size == self.place.local_size else None

    def restart_id(self) -> str | None:
        return self.restart_id_of(os.environ.get(JOB_ID))

    @staticmethod
    def restart_id_of(job_id: str | None) -> str | None:
        return f"job {job_id}" if job_id else None

    def exit_status(self, error: BaseException) -> int:
        """A job's failure policy sees only this, so it says whether a new pod would fare any better."""
        return 2 if getattr(error, "will_recur", False) else 1

    def note_success(self) -> None:
        """An eviction from here on would have a finished run started again."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def note_failure(self, account: str) -> None:
        with suppress(OSError):
            Path(os.environ[CAUSE_FILE]).write_text(account, encoding="utf-8", errors="replace")


class Torchrun(Launcher):
    """torchrun, or any other launcher that sets its variables."""

    name = "torchrun"
    started_us = may_span_hosts = True
    takes_nproc = False

    def agent(self) -> int | None:
        return os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def restart_id(self) -> str | None:
        """Not its restart count: a joining host leaves that 0."""
        if (agent := self.agent()) is None:
            return None
        if (run_id := os.environ["TORCHELASTIC_RUN_ID"]) != "none":
            return f"rendezvous {run_id}"
        started = Path(f"/proc/{agent}/stat").read_text().rpartition(")")[2].split()[19]  # pids get reused
        return f"agent {socket.gethostname()} {agent} {started}"


class OtherLauncher(Torchrun):
    """One that sets RANK and WORLD_SIZE but no LOCAL_RANK."""

    tells_local_rank = False
    may_isolate_gpus = True


class Srun(Launcher):
    """Slurm's srun, with a task for each rank."""

    name = "srun"
    started_us = may_span_hosts = may_isolate_gpus = True
    takes_nproc = False
    peer_access_advice = (
        "With --gpus-per-task or --gpu-bind, Slurm may hide each task's GPU from the others, and NCCL then cannot "
        "connect them. Ask for --gpus-per-node or --gres instead, or add --gpu-bind=none to srun."
    )

    def prepare_store(self) -> None:
        if "MASTER_ADDR" not in os.environ:
            command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        # Every task must arrive at the same port without talking. This range lies below those that Linux hands out.
        job, step = int(os.environ["SLURM_JOB_ID"]), os.environ["SLURM_STEP_ID"]
        os.environ.setdefault("MASTER_PORT", str(20000 + (job + zlib.crc32(step.encode())) % 12000))

    def export_placement(self) -> None:
        os.environ.update(self.place.as_environment())


def detect_launcher() -> Launcher:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_rank = int(env.get("LOCAL_RANK", rank))  # if unset, a guess until the ranks have met
        place = Placement(rank, size, local_rank, int(env.get("LOCAL_WORLD_SIZE", local_rank + 1)))
        if STORE_FILE in env:
            return PodLauncher(place) if CAUSE_FILE in env else OwnLauncher(place)
        return Torchrun(place) if "LOCAL_RANK" in env else OtherLauncher(place)
    # A batch script has SLURM_PROCID too, and is in no group.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _count_is_an_interactive_shells():
        rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        return Srun(Placement(rank, size, int(env["SLURM_LOCALID"]), _tasks_on_this_node()))
    return Launcher(Placement())


@functools.cache
def current_launcher() -> Launcher:
    """Detected once, because joining the group goes on to set torchrun's variables for user code."""
    return detect_launcher()


def placement() -> Placement:
    return current_launcher().place


def _count_is_an_interactive_shells() -> bool:
    """A shell from `srun --pty` has a task count and SLURM_PTY_PORT, and all that it starts inherits both.

    So stdin tells them apart: the shell has a terminal, a batch script /dev/null, and a task of a further srun a pipe.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    if os.isatty(0):
        return True
    with suppress(KeyError, OSError):  # our own may be redirected, as nohup does, so ask the process that Slurm started
        started = Path("/proc", os.environ["SLURM_TASK_PID"])
        has_terminal = (started / "stat").read_bytes().rpartition(b")")[2].split()[4] != b"0"
        is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and (started / "fd/0").samefile(os.devnull)
        return has_terminal or is_batch_script
    return False


def _tasks_on_this_node() -> int:
    """Slurm writes "4(x2),3" for two nodes of four tasks and one of three."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][int(os.environ["SLURM_NODEID"])]
