"""The recipes of docs/guides/custom-steps.md, as the page has them, with a model and data that are harder to repeat."""

import functools
import re

import torch
from torch import nn

from tests.support import toy
from tests.support.project import ROOT

PAGE = (ROOT / "docs/guides/custom-steps.md").read_text()
RECIPES = ("SAM", "Adversarial", "DINO")


def source_of(name):
    return re.search(rf"^class {name}\(.*?\n(?=\n\n)", PAGE, re.S | re.M)[0]


@functools.cache
def recipe(name):
    """With the toy's events, so that a test can stop it."""
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"^(?:import|from) .*", PAGE, re.M)), names)
    exec(compile(source_of(name), __file__, "exec"), names)
    return type(name, (names[name],), {"happen": toy.Toy.happen, "after_step": after_step, "__module__": __name__})


def after_step(self):
    self.happen(self.num_iterations)


class Blocks(nn.Module):
    """Odd sizes, a scalar, and two units."""

    def __init__(self, noisy=True):
        super().__init__()
        self.first, self.last, self.gain = nn.Linear(8, 11), nn.Linear(11, 3), nn.Parameter(torch.tensor(0.9))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(11, 11), nn.BatchNorm1d(11), nn.Tanh(), nn.Dropout(0.2))
            if noisy
            else nn.Sequential(nn.Linear(11, 11), nn.Tanh())
            for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.gain * self.last(x)


def samples(name, count=70):
    inputs = torch.randn(count, 2, 8, generator=torch.Generator().manual_seed(1))
    return [(x[0], x[0] + 0.1 * x[1]) if name == "DINO" else (x[0], int(x[0, :3].argmax())) for x in inputs]


def config(out_dir, name, **changes):
    """A step has five micro-batches, which divide by no process count."""
    own = {
        "model": {"name": Blocks},
        "data": {"train": {"name": functools.partial(samples, name)}},
        "train": {"batch_size": 14, "micro_batch_size": 3, "iters": 8, "log_every": 1, "bitwise": True},
        "eval": {},
        "checkpoint__every": 2,
    }
    return toy.config(out_dir, **own | changes)


def train(out_dir, name, **changes):
    """Or resume, if there is a checkpoint."""
    trainer = recipe(name)(config(out_dir, name, trainer_mode="train_resume", **changes))
    trainer.train()
