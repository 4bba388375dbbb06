"""Precision and determinism."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from framework.config.settings import TrainSettings
from framework.distributed.context import world

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def set_numerics(settings: TrainSettings) -> None:
    """Before anything is built, because initialising weights does arithmetic too."""
    on_gpu = world().device.type == "cuda"
    deterministic = settings.deterministic or (settings.bitwise and on_gpu)
    if on_gpu:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings.tf32
        torch.backends.cudnn.benchmark = settings.cudnn_benchmark and not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not repeatable without it
        torch.use_deterministic_algorithms(True)
    if settings.bitwise:
        torch.set_num_threads(1)  # a rank's share of the cores depends on the process count, and sums on the threads


@contextmanager
def forward_pass(settings: TrainSettings) -> Iterator[None]:
    """Mixed precision, and TorchScript held to one way of running.

    Left alone, it rewrites a scripted function after a few calls, so a resumed run would round its first steps
    differently. On a GPU that is a trade against speed, like the others that `train.deterministic` settles.
    """
    device = world().device.type
    repeatable = device == "cpu" or settings.deterministic or settings.bitwise
    with (
        torch.jit.optimized_execution(False) if repeatable else nullcontext(),
        torch.autocast(device, _DTYPES[settings.precision]) if settings.precision in _DTYPES else nullcontext(),
    ):
        yield


def build_scaler(settings: TrainSettings) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(world().device.type, enabled=settings.precision == "fp16")
