"""A sharded model on four processes: its memory against the unsharded run's, and its step against a loop by hand."""

import functools
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from framework import Trainer
from tools.benchmark.rounds import in_processes, in_turns, preload, ratio
from tools.benchmark.workloads import LEARNING_RATE, loss_of
from trainers.transformer import Transformer

_PROCESSES, _STEPS, _CONTEXT, _VOCABULARY, _PER_PROCESS = 4, 5, 64, 4096, 2
_ROUNDS_OF_MEMORY = 2  # it hardly varies


def _model() -> Transformer:
    return Transformer(_VOCABULARY, _CONTEXT, layers=16, heads=12, width=768)


def _texts() -> TensorDataset:
    tokens = torch.randint(_VOCABULARY, (256, _CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:])


class _Timed(Trainer):
    def before_training(self) -> None:
        self.ticks = list[float]()

    def compute_loss(self, batch: Any) -> torch.Tensor:
        return loss_of(self.model, *batch)

    def after_step(self) -> None:
        self.ticks.append(time.perf_counter())


def _train(shard: bool, **configs: Any) -> _Timed:
    common = {"model": _model, "data": {"train": _texts}, "optim": {"lr": LEARNING_RATE}, "out_dir": "run"}
    train = {"batch_size": _PROCESSES * _PER_PROCESS, "iters": _STEPS}
    (trainer := _Timed(common | {"train": train, "distributed": {"shard": shard}} | configs)).train()
    return trainer


def _samerun_step() -> float:
    return _step(_train(shard=True, checkpoint=False).ticks)


def _step_by_hand() -> float:
    """As torch's FSDP2 tutorial has it, with the fused optimizer that Samerun chooses too."""
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model, data, ticks = _model(), _texts(), list[float]()
    for unit in (*model.layers, model):
        fully_shard(unit)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    for _, batch in zip(range(_STEPS), DataLoader(data, _PER_PROCESS, sampler=DistributedSampler(data)), strict=False):
        loss_of(model, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(time.perf_counter())
    return _step(ticks)


def _step(ticks: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(ticks))


def _peak_of_launch(shard: bool, folder: str, pause_at: int) -> float:
    """In GiB, on the fullest rank but the one that builds the model. It saves after its first step and its second."""
    _train(shard, out_dir=folder, trainer_mode="train_resume", pause_at=pause_at, checkpoint={"every": 1, "keep": 1})
    peaks: list[Any] = [None] * _PROCESSES
    dist.all_gather_object(peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
    return float(max(peaks[1:]))


def _peak(shard: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return float(max(in_processes(_PROCESSES, _peak_of_launch, shard, folder, pause_at) for pause_at in (2, 4)))


def _measure(rounds: int) -> list[str]:
    preload(__name__)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in _model().parameters())
    peaks = in_turns({"sharded": lambda: _peak(True), "whole": lambda: _peak(False)}, min(rounds, _ROUNDS_OF_MEMORY))
    contenders = {"samerun": _samerun_step, "by hand": _step_by_hand}
    steps = in_turns({name: functools.partial(in_processes, _PROCESSES, f) for name, f in contenders.items()}, rounds)
    return [
        f"{size / 1e6:.0f} million parameters sharded over {_PROCESSES} processes. Peak memory through a save and a "
        f"resume, over the unsharded run's {median(peaks['whole']):.2f} GiB: {ratio(peaks['sharded'], peaks['whole'])}",
        f"A sharded step, over a hand-written FSDP2 loop's {median(steps['by hand']):.2f} s: "
        + ratio(steps["samerun"], steps["by hand"]),
    ]


def memory_and_step(rounds: int) -> Iterator[str]:
    """In a process of its own, because glibc reads its variable at the start. Without that it keeps freed buffers."""
    code = f"from {__name__} import _measure; print(*_measure({rounds}), sep=chr(10))"
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1048576"}
    yield from subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).splitlines()
