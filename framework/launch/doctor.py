"""`samerun doctor`: what this machine can run, and whether two processes can talk."""

import faulthandler
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator

import torch
import torch.distributed as dist

from framework import __version__
from framework.distributed.collectives import sum_over_ranks
from framework.distributed.context import join, leave
from framework.launch.devices import available_cores, installed_gpus
from framework.launch.processes import python_command, run_ranks

# module: (package, what it is for)
_OPTIONAL = {
    "h5py": ("h5py", "HDF5 datasets"),
    "PIL": ("pillow", "image folders and pictures"),
    "safetensors": ("safetensors", "pretrained weights in that format"),
    "torchmetrics": ("torchmetrics", "metrics over a whole set"),
    "transformers": ("transformers", "Hugging Face models"),
    "tensorboard": ("tensorboard", "that tracker"),
    "wandb": ("wandb", "that tracker"),
    "plotly": ("plotly", "samerun report"),
    "pandas": ("pandas", "runs as tables"),
    "optuna": ("optuna", "studies"),
    "pynvml": ("nvidia-ml-py", "leasing GPUs"),
    "redis": ("redis", "leases in Redis"),
    "psycopg": ("psycopg", "searches in PostgreSQL"),
    "submitit": ("submitit", "Slurm"),
    "dgl": ("dgl", "the node_classification task"),
    "detectron2": ("detectron2", "the detection task"),
}


def findings() -> Iterator[tuple[str, str]]:
    yield "Samerun", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}"
    yield "CPU cores", str(available_cores())
    yield "CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
    if torch.cuda.device_count() == 0:
        installed = installed_gpus()
        yield "GPUs", f"none that torch can use, though nvidia-smi lists {installed}" if installed else "none"
    for name, present in (("gloo", dist.is_gloo_available()), ("NCCL", dist.is_nccl_available())):
        yield f"{name} back end", "available" if present else "not in this build of torch"
    for module, (package, purpose) in _OPTIONAL.items():
        yield package, f"{_version(package) if importlib.util.find_spec(module) else 'not installed'} (for {purpose})"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "installed"


def all_reduce_trials() -> Iterator[tuple[str, bool]]:
    """Each back end that two processes can use here, and whether it works."""
    for backend, device in [("gloo", "cpu")] + [("NCCL", "cuda")] * (torch.cuda.device_count() >= 2):
        yield backend, run_ranks(python_command(f"{__name__}:add_up_ranks", device), 2).status == 0


def add_up_ranks(device_type: str) -> int:
    faulthandler.dump_traceback_later(60, exit=True)  # a broken link between GPUs shows as a hang
    world = join(device_type)
    total = sum_over_ranks(torch.tensor([world.rank + 1.0], device=world.device)).item()
    leave()
    return 0 if total == 3 else 1
