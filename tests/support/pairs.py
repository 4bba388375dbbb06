"""Small models and data for the task contrastive."""

import os
import signal

import torch
from torch import nn
from torch.nn.functional import logsigmoid, normalize

from framework.shards import is_sharded
from framework.tasks.contrastive import ContrastiveTrainer
from tests.support import toy


def views(size, columns=2):
    generator = torch.Generator().manual_seed(size)
    rows = torch.randn(size, 1, 6, generator=generator) + 0.5 * torch.randn(size, columns, 6, generator=generator)
    return [tuple(row) for row in rows]


class Encoder(nn.Module):
    """`scale` and `bias` are for a loss to use."""

    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        normalise = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.blocks = nn.ModuleList([nn.Linear(6, 8, bias=False), nn.Linear(8, 5)])
        self.between = nn.Sequential(normalise, nn.Tanh(), nn.Dropout(dropout))
        self.scale, self.bias = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor([-1.0]))

    def forward(self, x):
        return self.blocks[1](self.between(self.blocks[0](x)))


def sigmoid_loss(left, right, scale, bias):
    """That of SigLIP."""
    scores = normalize(left) @ normalize(right).T * scale.exp() + bias
    return -logsigmoid((2 * torch.eye(len(left)) - 1) * scores).sum() / len(left)


class SigmoidLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor([-1.0]))

    def forward(self, left, right):
        return sigmoid_loss(left, right, self.scale, self.bias)


class Killable(ContrastiveTrainer):
    """$KILL_AT is the iteration after which all ranks are killed."""

    def after_step(self):
        if str(self.num_iterations) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)


class WithModelsScale(Killable):
    def batch_loss(self, embeddings, ids):
        return {"sigmoid": sigmoid_loss(*embeddings, self.model.scale, -1), "size": embeddings[0].square().mean()}


class WithModelsBias(Killable):
    def batch_loss(self, embeddings, ids):
        bias = self.model.bias
        return sigmoid_loss(*embeddings, self.model.scale, bias.full_tensor() if is_sharded(bias) else bias)


class WithModelsLayer(Killable):
    def batch_loss(self, embeddings, ids):
        return (self.model.blocks[1](embeddings[0].repeat(1, 2)[:, :8]) - embeddings[1]).square().mean()


def config(out_dir=None, **changes):
    """A step has micro-batches of unequal sizes, which divide by no process count."""
    own = {
        "model": {"name": Encoder},
        "data": {"train": {"name": views, "size": 14}, "evaluate": {"val": {"name": views, "size": 19}}},
        "optim": {"name": "SGD", "lr": 0.1},
        "train": {"batch_size": 14, "micro_batch_size": 3, "iters": 2, "log_every": 1},
        "contrastive": {},
    }
    return toy.config(out_dir, **own | changes)


def train(out_dir, trainer=Killable, **changes):
    """Or resume, if there is a checkpoint."""
    trainer(config(out_dir, trainer_mode="train_resume", **changes)).train()
