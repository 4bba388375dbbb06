"""Precision and determinism."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from framework.config.settings import TrainSettings
from framework.distributed.context import world

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def set_determinism(settings: TrainSettings) -> None:
    """Before anything is built, because initialising weights does arithmetic too."""
    on_gpu = world().device.type == "cuda"
    if settings.deterministic or (settings.bitwise and on_gpu):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not repeatable without it
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    if settings.bitwise:
        torch.set_num_threads(1)  # a rank's share of the cores depends on the process count, and sums on the threads


def autocast(settings: TrainSettings) -> AbstractContextManager[Any]:
    if settings.precision == "fp32":
        return nullcontext()
    return torch.autocast(world().device.type, _DTYPES[settings.precision])


def build_scaler(settings: TrainSettings) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(world().device.type, enabled=settings.precision == "fp16")
