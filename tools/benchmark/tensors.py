"""Building a trainer and loading its checkpoint, for a model with very many small tensors."""

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

from framework import Trainer
from tools.benchmark.rounds import in_processes, in_turns, ratio

_FEW, _MANY = 5_000, 20_000


class _Summing(Trainer):
    def compute_loss(self, batch: Any) -> torch.Tensor:
        return torch.cat([parameter.flatten() for parameter in self.model.parameters()]).sum()


def _trainer(tensors: int, folder: str) -> Trainer:
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(tensors // 2))
    return _Summing({"model": model, "data": {"train": [0]}, "train": {"batch_size": 1, "iters": 1}, "out_dir": folder})


def _save(tensors: int, folder: str) -> None:
    _trainer(tensors, folder).train()


def _resume(tensors: int, folder: str) -> float:
    started = time.perf_counter()
    _trainer(tensors, folder).load_ckpt(str(next(Path(folder).glob("epc*/*.tar"))))
    return time.perf_counter() - started


def many_tensors(rounds: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        runs = {"few": (_FEW, f"{folder}/few"), "many": (_MANY, f"{folder}/many")}
        for run in runs.values():
            in_processes(1, _save, *run)
        times = in_turns(
            {name: functools.partial(in_processes, 1, _resume, *run) for name, run in runs.items()}, rounds
        )
    yield (
        f"Building and resuming with {_MANY:,} tensors, over {median(times['few']):.1f} s with {_FEW:,}: "
        + ratio(times["many"], times["few"])
    )
