"""This process's place in its job, read from the environment. Does not import torch."""

import functools
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

# Set by our launcher for its ranks: the file through which they find each other. A file, so no port can collide.
STORE_FILE = "SAMERUN_STORE_FILE"

_ranks_on_this_host: list[int] = []  # once they have been counted, which is only done without LOCAL_RANK


@dataclass(frozen=True)
class Placement:
    """Any launcher that sets torchrun's variables counts as torchrun."""

    launcher: Literal["samerun", "torchrun", "srun"] | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Placement":
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            local_rank = int(env.get("LOCAL_RANK", rank))  # a guess, until the ranks have met and been counted
            local_size = int(env.get("LOCAL_WORLD_SIZE", local_rank + 1))
            return cls("samerun" if STORE_FILE in env else "torchrun", rank, size, local_rank, local_size)
        # A batch script has SLURM_PROCID too, and is in no group.
        if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _count_is_an_interactive_shells():
            rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
            return cls("srun", rank, size, int(env["SLURM_LOCALID"]), _tasks_on_this_node())
        return cls()

    def as_environment(self) -> dict[str, str]:
        """The variables that torchrun sets, which user code reads."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
        }


@functools.cache
def placement() -> Placement:
    """Read once, because joining the group goes on to set torchrun's variables for user code."""
    place = Placement.from_environment()
    if _ranks_on_this_host:
        return replace(place, local_rank=_ranks_on_this_host.index(place.rank), local_size=len(_ranks_on_this_host))
    return place


def lacks_local_rank() -> bool:
    """Whether the launcher has set only RANK and WORLD_SIZE, as the training operators of Kubernetes do."""
    return placement().launcher == "torchrun" and "LOCAL_RANK" not in os.environ


def note_ranks_on_this_host(ranks: list[int]) -> None:
    _ranks_on_this_host[:] = ranks
    placement.cache_clear()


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
