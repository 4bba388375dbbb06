"""How long a save holds up training."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from framework import Trainer
from tools.benchmark.rounds import in_processes, ratio

T = TypeVar("T", bound=Trainer)

_WIDTH, _LAYERS = 2048, 12  # 50 million weights, and with AdamW's two moments 604 MB


class _Saving(Trainer):
    """Saves after every step. A save lies between `after_step` and the next step's first call, to `loss_count`."""

    transient = ("_buffers",)

    def before_training(self) -> None:
        self.blocked, self.copied, self.saved = list[float](), list[float](), list[float]()
        self._buffers: list[Tensor] = []

    def compute_loss(self, batch: Any) -> Any:
        return self.model(batch[0]).square().mean()

    def after_step(self) -> None:
        while self.num_iterations > 1 and not any(Path("run").glob(f"*_iter[[]{self.num_iterations - 1}]_*")):
            time.sleep(0.05)  # real saves are far apart, so the one before has ended
        time.sleep(0.5)
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = [*self.model.state_dict().values(), *moments]
        self._buffers = self._buffers or [tensor.clone() for tensor in tensors]
        started = time.perf_counter()
        torch.save(tensors, "plain.pt")
        self.saved.append(time.perf_counter() - started)
        Path("plain.pt").unlink()
        started = time.perf_counter()
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor)
        self._left = time.perf_counter()
        self.copied.append(self._left - started)

    def loss_count(self, batch: Any) -> None:
        if self.num_iterations:
            self.blocked.append(time.perf_counter() - self._left)


class _Timing(Trainer):
    """Measures each save that follows `after_step`, with no pause but one before the first."""

    def before_training(self) -> None:
        self.blocked = list[float]()

    def compute_loss(self, batch: Any) -> Any:
        return self.model(batch[0]).square().mean()

    def after_step(self) -> None:
        time.sleep(2 if self.num_iterations == 2 else 0)  # a real run's first save is further from its first step
        self._left = time.perf_counter()

    def loss_count(self, batch: Any) -> None:
        if self.num_iterations > 1:
            self.blocked.append(time.perf_counter() - self._left)


def _train(kind: type[T], iters: int, every: int) -> T:
    trainer = kind(
        {
            "model": nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))),
            "data": {"train": TensorDataset(torch.randn(64, _WIDTH))},
            "train": {"batch_size": 2, "iters": iters},
            "checkpoint": {"every": every, "keep": 1},
            "out_dir": "run",
        }
    )
    trainer.train()
    return trainer


def _far_apart(rounds: int) -> list[list[float]]:
    trainer = _train(_Saving, rounds + 2, every=1)
    return [times[1 : rounds + 1] for times in (trainer.blocked, trainer.copied, trainer.saved)]


def _first_and_close_behind() -> tuple[float, float, float]:
    """And `torch.save` with a sync, which is what the disk takes."""
    trainer = _train(_Timing, iters=5, every=2)
    started = time.perf_counter()
    with Path("plain.pt").open("wb") as file:
        torch.save([trainer.model.state_dict(), trainer.optimizer.state_dict()], file)
        file.flush()
        os.fsync(file.fileno())
    return trainer.blocked[0], trainer.blocked[2], time.perf_counter() - started


def saving(rounds: int) -> Iterator[str]:
    blocked, copied, saved = in_processes(1, _far_apart, rounds)
    yield (
        f"Training blocked by a 604 MB save, over a copy's {median(copied):.3f} s: {ratio(blocked, copied)}. "
        f"torch.save: {ratio(saved, copied)}"
    )
    first, behind, synced = zip(*(in_processes(1, _first_and_close_behind) for _ in range(rounds)), strict=True)
    yield (
        f"By the first save: {median(first):.3f} s. By one that comes two steps later: {median(behind):.2f} s, "
        f"over torch.save with a sync ({median(synced):.2f} s): {ratio(behind, synced)}"
    )
