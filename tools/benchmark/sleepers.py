"""A model whose layers sleep where a GPU would compute, and its training: by Samerun, and by hand.

The weights and their gradients are real, so the ranks send and hold what they would for any model of this size.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from framework import Trainer

_WIDTH, _LEARNING_RATE = 1000, 0.1
LAYER_BYTES = 4 * _WIDTH**2


@dataclass(frozen=True)
class Job:
    """What is trained, and how."""

    ranks: int
    micro_batches: int  # in a step, on all ranks together. Each is one sample.
    bitwise: bool = False
    shards: int = 1  # the size of a group that has the model once
    by_hand: bool = False
    layers: int = 25
    forward: float = 0  # seconds for one micro-batch through all layers
    backward: float = 0
    node: int | None = None  # the ranks of a machine, as they are told. None has them all on one.

    @property
    def gradient_bytes(self) -> int:
        return self.layers * LAYER_BYTES


class _AddMean(torch.autograd.Function):
    """Its own work counts towards the time that it is to take."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, forward: float, backward: float) -> Tensor:
        end, ctx.seconds = time.perf_counter() + forward, backward
        ctx.save_for_backward(weight)
        outputs = inputs + weight.mean()
        time.sleep(max(end - time.perf_counter(), 0))
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        end, (weight,) = time.perf_counter() + ctx.seconds, ctx.saved_tensors
        of_weight = torch.full_like(weight, gradient.sum().item() / weight.numel())
        time.sleep(max(end - time.perf_counter(), 0))
        return gradient, of_weight, None, None


class Sleeper(nn.Module):
    seconds = (0.0, 0.0)  # forward and backward. For the whole process, and nothing until the step that is measured.

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(_WIDTH, _WIDTH))

    def forward(self, inputs: Tensor) -> Any:
        return _AddMean.apply(inputs, self.weight, *Sleeper.seconds)  # type: ignore[no-untyped-call]


def train(job: Job, steps: int, tick: Callable[[], None]) -> nn.Module:
    """With plain SGD, which has no state. Calls `tick` before the first step, and after each."""
    return (_by_hand if job.by_hand else _samerun)(job, steps, tick)


def _model(job: Job) -> nn.Sequential:
    return nn.Sequential(*(Sleeper() for _ in range(job.layers)))


def _samples(job: Job) -> Tensor:
    return torch.linspace(1, 2, job.micro_batches)


def _samerun(job: Job, steps: int, tick: Callable[[], None]) -> nn.Module:
    class Sleeping(Trainer):
        def compute_loss(self, batch: Any) -> Any:
            return self.model(batch[0]).square().mean()

        def before_training(self) -> None:
            tick()

        def after_step(self) -> None:
            tick()

    trainer = Sleeping(
        {
            "model": lambda: _model(job),
            "data": {"train": TensorDataset(_samples(job))},
            "train": {"batch_size": job.micro_batches, "micro_batch_size": 1, "iters": steps, "bitwise": job.bitwise},
            "optim": {"name": "SGD", "lr": _LEARNING_RATE},
            "distributed": {"shard": job.shards > 1 and {"within": job.shards}},
            "checkpoint": False,
            "out_dir": "run",
        }
    )
    trainer.train()
    return trainer.model


def _by_hand(job: Job, steps: int, tick: Callable[[], None]) -> nn.Module:
    """DDP sends once a step. FSDP2 reduces after each micro-batch, or it would hold the whole gradient."""
    from torch.distributed.fsdp import fully_shard

    assert job.shards in (1, job.ranks) and job.micro_batches % job.ranks == 0
    dist.init_process_group("gloo")
    layers = _model(job)
    if job.shards > 1:
        for unit in (*layers, layers):
            fully_shard(unit)
    model: Any = layers if job.shards > 1 else DistributedDataParallel(layers, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE)
    *earlier, last = mine = _samples(job)[dist.get_rank() :: job.ranks].split(1)

    def backward(sample: Tensor) -> None:
        (model(sample).square().mean() / len(mine)).backward()

    tick()
    for _ in range(steps):
        for sample in earlier:
            with model.no_sync() if job.shards == 1 else nullcontext():
                backward(sample)
        backward(last)
        optimizer.step()
        optimizer.zero_grad()
        tick()
    return layers
