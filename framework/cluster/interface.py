"""What Slurm, Kubernetes and Ray have in common: what a run asks of them, and how its job is followed."""

import os
import re
import site
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from framework.cluster.pickled_call import PickledCall
from framework.config.overrides import parse_override, show_override
from framework.config.secrets import masked
from framework.errors import UsageError
from framework.launching.request import LaunchRequest

_KEY_OF_A_SERVICE = re.compile(r"(STORAGE|ACCOUNT|LICENSE|SAS)_KEY$")  # however ordinary its value looks


class Process(Protocol):
    def poll(self) -> int | None:
        """Its exit status, once it has ended. Above 128 if a signal ended it."""

    def stop(self) -> None:
        """Ask it to save and end."""

    def close(self) -> None: ...


class Queue(Protocol):
    """Where a search sends its runs."""

    capacity: int  # how many at once, unless the user says

    def follow(self, call: PickledCall, folder: Path, environment: Mapping[str, str]) -> Process:
        """The job in which every rank makes this call."""


@dataclass(frozen=True)
class Cluster:
    """What each run asks for. A subclass adds its system's settings. Each field is the flag of that name."""

    nodes: int = 1
    gpus_per_node: int = 0
    gpu_type: str | None = None
    cpus: int | None = None  # for each process
    mem: str | None = None  # for each node

    def submit(self, request: LaunchRequest) -> int:
        """Send one run, and tell the user what became of it. Returns the command's exit status."""
        raise NotImplementedError

    def check_command(self, request: LaunchRequest) -> None:
        """Refuse flags that this system cannot be given, before a run or a search begins."""

    def queue(self, nproc: int | None, device: str | None) -> Queue:
        raise NotImplementedError

    def processes_per_node(self, nproc: int | None) -> int:
        return nproc or self.gpus_per_node or 1

    def check_gpus(self, nproc: int | None, device: str | None, gpus: int) -> None:
        """`gpus` are those of each node."""
        if self.gpu_type and not self.gpus_per_node:
            raise UsageError("--gpu_type needs a number of GPUs. Add --gpus_per_node.")
        if device != "cpu" and 0 < gpus < (processes := self.processes_per_node(nproc)):
            raise UsageError(
                f"The job would have {processes} processes and {gpus} GPU(s) on each node, and NCCL "
                "refuses two processes on one GPU. Ask for a GPU for each process, or lower --nproc."
            )

    def device(self, asked: str | None) -> str:
        """Never left open: a job must neither fall back to the CPU, nor take a GPU that it has not asked for."""
        if asked == "cuda" and not self.gpus_per_node:
            raise UsageError("--device cuda needs a number of GPUs. Add --gpus_per_node.")
        return asked or ("cuda" if self.gpus_per_node else "cpu")


def checkout() -> str | None:
    """The folder that a job must add to its PYTHONPATH to find this Samerun. None if that is installed."""
    home = str(Path(__file__).parents[2])
    return None if home in site.getsitepackages() else home


def mebibytes(size: str, flag: str) -> int:
    """As Slurm reads it, so that 64G means the same everywhere. To Kubernetes, 64m would be 0.064 bytes."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])i?B?", size.strip(), re.IGNORECASE)
    if match and (count := round(float(match[1]) * {"M": 1, "G": 2**10, "T": 2**20}[match[2].upper()])):
        return count
    raise UsageError(f"{flag} cannot be {size!r}. Give it like 512M, 64G or 1T.")


def variables(entries: Sequence[str]) -> dict[str, str]:
    """From the values of --env. A name alone stands for the variable of this shell."""
    found = {}
    for name, equals, value in (entry.partition("=") for entry in entries):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError("--env takes NAME=VALUE, like NCCL_DEBUG=INFO. A name has only letters, digits and _.")
        if not equals and name not in os.environ:
            raise UsageError(f"--env {name} has no value, and this shell has no such variable. Give NAME=VALUE.")
        found[name] = value if equals else os.environ[name]
    return found


def refuse_secrets(request: LaunchRequest, environment: Mapping[str, str], advice: str) -> None:
    """For a system that shows the command of a job to others."""
    for text in request.overrides:
        if show_override(text) != text:
            raise UsageError(f"--set {parse_override(text)[0]} holds a secret. {advice}")
    for name, value in environment.items():
        is_path = value.startswith("/") and masked(value) == value and name.endswith(("_CREDENTIALS", "_FILE"))
        if not is_path and (masked(value, name) != value or _KEY_OF_A_SERVICE.search(name)):
            raise UsageError(f"--env {name} holds a secret. {advice}")
    if masked(request.url_to_read) != request.url_to_read:
        raise UsageError(f"{masked(request.url_to_read)} holds a secret. {advice}")
