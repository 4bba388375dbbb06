"""How many processes to start, and on what. Decided without torch, whose import would double the time to start."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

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


def _amd_gpus() -> int | None:
    """None unless torch is built for ROCm. Then torch is asked, because there are several ways to hide a card."""
    spec = importlib.util.find_spec("torch")
    versions = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    if not (versions and versions.exists() and re.search(r"^hip\b.*= *['\"]", versions.read_text(), re.MULTILINE)):
        return None
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return int(answer[-1]) if answer and answer[-1].isdecimal() else 0


def plan_processes(nproc: int | None, device: str | None) -> tuple[int, str | None]:
    """The number of processes, and their device type. None leaves that to torch, which may know GPUs that we don't."""
    if nproc is not None and not 1 <= nproc <= MOST_PROCESSES:
        raise UsageError(f"--nproc should be from 1 to {MOST_PROCESSES}, not {nproc}.")
    entries = visible_gpus()
    if device == "cpu":
        return nproc or len(entries or ()) or 1, "cpu"
    gpus = len(entries) if entries is not None else installed_gpus() or (nproc != 1 and _amd_gpus()) or 0
    if gpus == 0:
        return nproc or 1, device
    if nproc is not None and nproc > gpus:
        source = "this machine has" if entries is None else "CUDA_VISIBLE_DEVICES lists"
        raise UsageError(
            f"--nproc {nproc} asks for more processes than the {gpus} GPU(s) that {source}. Lower it, or pass "
            "--device cpu."
        )
    return nproc or gpus, "cuda"


def set_allocator_default() -> None:
    """Before and after the config is loaded. torch reads only one of its variables, and ours comes first."""
    name, ours = "PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512"
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"} & os.environ.keys():
        os.environ.setdefault(name, ours)
    elif os.environ.get(name) == ours:
        del os.environ[name]


def available_cores() -> int:
    """Those that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores(local_ranks: int) -> int:
    return max(available_cores() // local_ranks, 1)
