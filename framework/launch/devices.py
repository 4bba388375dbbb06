"""How many processes to start, and on what. Decided without torch, whose import would double the time to start."""

import os
import re
import shutil
import subprocess
from collections import Counter

from framework.errors import UsageError

MOST_PROCESSES = 256
_ENTRY = re.compile(r"\d+|(GPU|MIG)-[\w/-]+")


def visible_gpus() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES, or None if it is unset."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        return None
    if value.strip() in ("", "-1", "NoDevFiles"):  # the last is Slurm's way to say none
        return []
    entries = [entry.strip() for entry in value.strip().removesuffix(",").split(",")]
    for entry in entries:
        if not _ENTRY.fullmatch(entry):
            raise UsageError(
                f"CUDA_VISIBLE_DEVICES={value} has the entry {entry!r}. List indices, UUIDs or MIG names with commas "
                "between them, like 0,1."
            )
    entries = [str(int(entry)) if entry.isdecimal() else entry for entry in entries]
    for entry, count in Counter(entries).items():
        if count > 1:
            raise UsageError(
                f"CUDA_VISIBLE_DEVICES={value} has a duplicate: GPU {entry}. Each process needs a GPU of its own, so "
                "list each once."
            )
    return entries


def installed_gpus() -> int:
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def plan_processes(nproc: int | None, device: str | None) -> tuple[int, str | None]:
    """The number of processes, and their device type. None leaves that to torch, which may know GPUs that we don't."""
    if nproc is not None and not 1 <= nproc <= MOST_PROCESSES:
        raise UsageError(f"--nproc should be from 1 to {MOST_PROCESSES}, not {nproc}.")
    entries = visible_gpus()
    if device == "cpu":
        return nproc or len(entries or ()) or 1, "cpu"
    gpus = installed_gpus() if entries is None else len(entries)
    if gpus == 0:
        return nproc or 1, device
    if nproc is not None and nproc > gpus:
        source = "this machine has" if entries is None else "CUDA_VISIBLE_DEVICES lists"
        raise UsageError(
            f"--nproc {nproc} asks for more processes than the {gpus} GPU(s) that {source}. Lower it, or pass "
            "--device cpu."
        )
    return nproc or gpus, "cuda"


def available_cores() -> int:
    """Those that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores(local_ranks: int) -> int:
    return max(available_cores() // local_ranks, 1)
