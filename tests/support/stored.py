"""The trainers of some fixtures. Their checkpoints name these classes, so keep the names and what they compute."""

import copy
import dataclasses
import enum
import itertools
import random
from collections import Counter, defaultdict, deque
from fractions import Fraction

import numpy as np
import torch
from torch import nn

from samerun import Callback, Trainer


class Stage(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Best:
    loss: float
    weights: np.ndarray


class Noisy(torch.utils.data.Dataset):
    def __init__(self, offset=0):
        self.points, self.scale, self.rng = torch.randn(16, 6) + offset, 1.0, np.random.default_rng(0)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + self.scale * self.rng.normal()


class Cooling(Callback):
    def __init__(self):
        self.factor = 0.9

    def after_step(self, trainer):
        self.factor **= 0.5
        trainer.train_data.scale *= self.factor


class Distiller(Trainer):
    def build_model(self):
        return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))

    def build_train_data(self):
        return Noisy()

    def before_training(self):
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def compute_loss(self, batch):
        return (self.model(batch) - self.teacher(batch) - 1).square().mean()

    @torch.no_grad()
    def after_step(self):
        for slow, fast in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            slow.lerp_(fast, 0.5)


class Keeper(Distiller):
    """Its loss depends on state of every kind that format 4 has."""

    def __init__(self, configs):
        super().__init__(configs)
        self.recent, self.stages, self.sums = deque(maxlen=3), Counter(), defaultdict(float)
        self.stage, self.best, self.share, self.seen = Stage.EARLY, None, Fraction(1), set()
        self.ticket, self.centre, self.python, self.act = itertools.count(), torch.zeros(6), random.Random(1), torch.abs

    def compute_loss(self, batch):
        shift = sum(self.recent) + self.stages[Stage.EARLY] + self.sums["bias"] + self.stage.value + len(self.seen)
        shift += float(self.share) + (self.best.weights.sum() if self.best else 0) + self.python.random()
        return super().compute_loss(self.act(batch - self.centre) + float(shift) / 10)

    def after_step(self):
        super().after_step()
        bias, ticket = self.model[2].bias.item(), next(self.ticket)
        self.recent.append(np.float32(bias))
        self.stages[self.stage] += 1
        self.sums["bias"] += bias
        self.seen.add((ticket, "step"))
        self.share /= 2
        self.centre += 0.1
        if ticket == 2:
            self.stage, self.act = Stage.LATE, nn.functional.silu
            self.best = Best(bias, self.model[0].bias.detach().numpy().copy())


KEEPER = {"optim": {"name": "SGD", "lr": 0.1}, "train": {"callbacks": [Cooling]}}


class Careless(Distiller):
    """What 0.2.0 let pass: it saved no teacher and seeded no generator, and a new run is refused for the rest."""

    build_train_data = Trainer.build_train_data

    def compute_loss(self, batch):
        fit = super().compute_loss(batch)
        return {"fit": fit, "total": fit + 0.1 * self.model[0].weight.square().sum()}

    def on_train_epoch_end(self):
        pass


CARELESS = {
    "data": {"train": {"name": "concat", "datasets": [Noisy, {"name": Noisy, "offset": 1}], "weights": [0.7, 0.3]}},
    "optim": {"name": "SGD", "lr": 0.1, "scheduler": {"name": "LinearLR"}},
    "epochs": 3,
}

_SETS = [Noisy, {"name": Noisy, "offset": 1}]
STAGED = {
    "data": {"train": Noisy},
    "optim": {"name": "Adam", "lr": 0.05},
    "train": {
        "iters": None,
        "batch_size": 5,
        "stages": [
            {"iters": 2},
            {
                "iters": 5,
                "data.train": {"name": "concat", "datasets": _SETS[::-1], "weights": [2, 1]},
                "optim.warmup": 2,
            },
            {"iters": 3, "data.train": _SETS[1], "optim.scheduler": "linear"},
        ],
    },
}


class Staged(Trainer):
    def build_model(self):
        return nn.Linear(6, 1)

    def compute_loss(self, batch):
        return (self.model(batch.float()) - 1).square().mean()
