"""Random kinds of state and generators, in random places of random trainers. Each resumes in a new process."""

import collections
import os
import random
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from samerun import Callback, Trainer
from tests.support import files
from tests.support.groups import in_group


class Box:
    def __init__(self, content):
        self.content = content


class Saving:
    def __init__(self):
        self.total = 0.0

    def state_dict(self):
        return {"total": np.float64(self.total)}

    def load_state_dict(self, state):
        self.total = state["total"]


def nudge_module(module, x):
    module.weight.data.add_(x)
    return module


def nudge_saving(saving, x):
    saving.total += x
    return saving


def extended(rows, x):
    rows.append(x)
    return rows


# How each is made, how it changes, and the number that it then stands for.
KINDS = {
    "number": (lambda: 0.5, lambda v, x: 0.7 * v + x, float),
    "text": (lambda: "", lambda v, x: v + f"{x:.1f}", lambda v: len(v) / 9),
    "tensor": (lambda: torch.ones(3), lambda v, x: 0.9 * v + x, lambda v: v.sum().item()),
    "tensor in place": (
        lambda: torch.ones(70_000),
        lambda v, x: v.index_fill_(0, torch.tensor([9]), x),
        lambda v: v[9].item(),
    ),
    "array in place": (lambda: np.ones(4), lambda v, x: np.add(v, x, out=v), lambda v: v.sum()),
    "list": (list, extended, sum),
    "deque": (lambda: collections.deque(maxlen=3), extended, sum),
    "dict": (dict, lambda v, x: v | {len(v): x}, lambda v: sum(v.values())),
    "module": (lambda: nn.Linear(2, 2).requires_grad_(False), nudge_module, lambda v: v.weight.sum().item()),
    "state_dict": (Saving, nudge_saving, lambda v: v.total),
}
GENERATORS = {
    "default_rng": (np.random.default_rng, None, lambda v: v.random()),
    "RandomState": (np.random.RandomState, None, lambda v: v.rand()),
    "Random": (random.Random, None, lambda v: v.random()),
    "torch": (torch.Generator, None, lambda v: torch.rand((), generator=v).item()),
}
NESTS = {
    "object": (Box, "content"),
    "namespace": (lambda value: SimpleNamespace(content=value), "content"),
    "list": (lambda value: [None, value], 1),
    "dict": (lambda value: {"kept": 1, 7: value}, 7),
}
OWNERS = ["trainer", "callback", "layer", "dataset", "transform", "global"]
GLOBAL = Box(None)

Item = collections.namedtuple("Item", "name owner kind nests born")


def draw(seed):
    dice, items = random.Random(seed), []
    for number in range(dice.randint(4, 9)):
        owner = dice.choice(OWNERS)
        kind = dice.choice(list(GENERATORS) if owner == "global" else [*KINDS, *GENERATORS])
        nests = dice.choices(list(NESTS), k=dice.randint(0, 3))
        born = dice.choice(["built", "built", "launch", 1, 4] if owner != "global" else ["built"])
        items.append(Item(f"item{number}", owner, kind, nests, born))
    stops = [(step, dice.choice(["pause", "SIGTERM", "SIGKILL"])) for step in sorted(dice.sample(range(1, 9), 2))]
    return items, stops, [dice.choice([0, 0, 2]) for _ in range(4)]


def create(owner, item):
    value = (KINDS | GENERATORS)[item.kind][0]()
    for nest in reversed(item.nests):
        value = NESTS[nest][0](value)
    owner.held[item.name] = value


def place_of(owner, item):
    table, key = owner.held, item.name
    for nest in item.nests:
        inner, key = table[key], NESTS[nest][1]
        table = vars(inner) if key == "content" else inner
    return table, key


def total(owner, items, *roles):
    """Of what the owner holds so far."""
    places = [(item, *place_of(owner, item)) for item in items if item.owner in roles and item.name in owner.held]
    return float(np.sin(sum((KINDS | GENERATORS)[item.kind][2](table[key]) for item, table, key in places)))


class Transform:
    def __init__(self, items):
        self.items, self.held = items, {}

    def __call__(self, x):
        return x + total(self, self.items, "transform") + total(GLOBAL, self.items, "global")


class Rows(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items, self.held, self.transform = items, {}, Transform(items)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.transform(torch.randn(4) * total(self, self.items, "dataset"))


class Layer(nn.Linear):
    def __init__(self, items):
        super().__init__(4, 4)
        self.items, self.held = items, {}

    def forward(self, x):
        return super().forward(x) + total(self, self.items, "layer")


class Shrinking(Callback):
    def __init__(self, items):
        self.items, self.held = items, {}

    def before_update(self, trainer):
        trainer.model[0].weight.grad += total(self, self.items, "callback")


class Holding(Trainer):
    def __init__(self, configs):
        self.items, self.held, GLOBAL.held = draw(configs["draw"])[0], {}, {}
        callback = Shrinking(self.items)
        super().__init__(configs | {"train": configs["train"] | {"callbacks": [callback]}})
        rows = self.train_data
        self.owners = dict(zip(OWNERS, (self, callback, self.model[0], rows, rows.transform, GLOBAL), strict=True))
        self.bear("built")

    def bear(self, moment):
        for item in self.items:
            if item.born == moment:
                create(self.owners[item.owner], item)

    def build_model(self):
        return nn.Sequential(Layer(self.items), nn.Dropout(0.1), nn.Linear(4, 1))

    def build_train_data(self):
        return Rows(self.items)

    def before_training(self):
        self.bear("launch")

    def compute_loss(self, batch):
        return (self.model(batch) - total(self, self.items, "trainer")).square().mean()

    def after_step(self):
        self.bear(self.num_iterations)
        for item in self.items:
            if item.kind in KINDS and item.name in self.owners[item.owner].held:
                table, key = place_of(self.owners[item.owner], item)
                table[key] = KINDS[item.kind][1](table[key], self.model[2].bias.item())
        if (name := os.environ.get(f"AFTER_{self.num_iterations}")) is not None:
            os.kill(os.getpid(), getattr(signal, name))


def launch(folder, seed, workers, step=None, how=None):
    if how in ("SIGTERM", "SIGKILL"):
        os.environ[f"AFTER_{step}"] = how
    configs = {"draw": seed, "out_dir": str(folder), "optim": {"lr": 0.1}, "data": {"num_workers": workers}}
    configs |= {"train": {"batch_size": 4, "iters": 10, "log_every": 1}, "checkpoint": {"every": 2}}
    try:
        Holding(configs | {"pause_at": step if how == "pause" else None}).train()
    except SystemExit as stop:
        assert stop.code == 143


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 30))])
def test_a_resume_in_a_new_process_has_the_same_bits(tmp_path, seed):
    _, stops, workers = draw(seed)
    in_group(1, launch, tmp_path / "unbroken", seed, workers.pop())
    for step, how in stops:
        try:
            in_group(1, launch, tmp_path / "broken", seed, workers.pop(), step, how)
        except FileNotFoundError:  # a killed process leaves no result
            assert how == "SIGKILL"
    in_group(1, launch, tmp_path / "broken", seed, workers.pop())
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert not (tmp_path / "broken/attempts").exists() or stops[0][1] == "SIGKILL"
