"""What this machine has."""

import importlib.metadata
import importlib.util
import os
import platform
import re
from collections.abc import Iterator

import torch
import torch.distributed as dist

from framework import __version__
from framework import device as devices
from framework.config.secrets import masked
from framework.launching.devices import available_cores, installed_gpus

# module: (package, what it is for)
_OPTIONAL = {
    "h5py": ("h5py", "HDF5 datasets"),
    "PIL": ("pillow", "image folders and pictures"),
    "safetensors": ("safetensors", "pretrained weights in that format"),
    "torchmetrics": ("torchmetrics", "metrics over a whole set"),
    "transformers": ("transformers", "Hugging Face models"),
    "tensorboard": ("tensorboard", "that tracker"),
    "wandb": ("wandb", "that tracker"),
    "mlflow": ("mlflow-skinny", "that tracker"),
    "plotly": ("plotly", "samerun report"),
    "pandas": ("pandas", "runs as tables"),
    "optuna": ("optuna", "studies"),
    "pynvml": ("nvidia-ml-py", "leasing GPUs"),
    "redis": ("redis", "leases in Redis"),
    "psycopg": ("psycopg", "searches in PostgreSQL"),
    "submitit": ("submitit", "Slurm"),
    "ray": ("ray", "Ray"),
    "dgl": ("dgl", "the node_classification task"),
    "detectron2": ("detectron2", "the detection task"),
}


_VARIABLES = re.compile(r"(NCCL|TORCH_NCCL|GLOO|PYTORCH|CUBLAS)_.*|(HIP|ROCR)_VISIBLE_DEVICES|OMP_NUM_THREADS")


def findings() -> Iterator[tuple[str, str]]:
    yield "Samerun", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, {devices.toolkit() or 'without CUDA'}"
    yield "CPU cores", str(available_cores())
    yield "CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
    yield from ((name, masked(os.environ[name], name)) for name in sorted(filter(_VARIABLES.fullmatch, os.environ)))
    for index in range(devices.count()):
        gpu = torch.device(devices.accelerator() or "", index)
        yield f"GPU {index}", f"{devices.name(gpu)}, {devices.total_memory(gpu) / 2**30:.3g} GiB"
    if devices.count() == 0:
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
