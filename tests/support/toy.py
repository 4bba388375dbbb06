"""A tiny task with all that makes a run hard to repeat: augmentation, dropout, BatchNorm and a rare branch."""

import copy
import json
import os
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from framework import Trainer
from framework.config.overrides import apply_overrides
from framework.tracking.pictures import save_grid


class Points(Dataset):
    def __init__(self, size, noise=0.1, reads=None, delay=0, poison=None):
        self.x = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))
        self.y = (self.x[:, :3] + self.x[:, 3:] ** 2).argmax(1)
        self.noise, self.reads, self.delay, self.poison = noise, reads, delay, poison

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.reads:
            with Path(self.reads).open("a") as file:
                file.write(f"{index}\n")
        if self.delay:
            time.sleep(self.delay)
        x = self.x[index] + self.noise * (torch.randn(6) + random.random() + np.random.rand())
        return {"x": x * float("nan") if index == self.poison else x, "y": self.y[index], "index": index}


class Stream(IterableDataset):
    """Shuffles with the global generator, and splits itself over loader workers as torch's tutorial does."""

    def __init__(self, size, delay=0):
        self.points = Points(size, delay=delay)
        self.rows = list(range(size))

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = self.rows[worker.id :: worker.num_workers] if worker else self.rows
        return (self.points[index] for index in random.sample(rows, len(rows)))


class ShardedStream(Stream):
    """The first shard gets half of the samples."""

    def shard(self, num_shards, index):
        part, half = copy.copy(self), len(self.rows) // 2
        if num_shards > 1:
            part.rows = self.rows[half:][index - 1 :: num_shards - 1] if index else self.rows[:half]
        return part


class StatefulStream(IterableDataset):
    def __init__(self, size, reads=None):
        self.points, self.next = Points(size, reads=reads), 0

    def __iter__(self):
        while self.next < len(self.points):
            self.next += 1
            yield self.points[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class ShufflingStatefulStream(StatefulStream):
    """Keeps its place, but draws its order anew whenever it is iterated."""

    def __iter__(self):
        order = torch.randperm(len(self.points)).tolist()
        while self.next < len(order):
            self.next += 1
            yield self.points[order[self.next - 1]]
        self.next = 0


class Net(nn.Module):
    def __init__(self, width=16, dropout=0.2, norm=True):
        super().__init__()
        normalise = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(6, width, bias=False), normalise, nn.Tanh(), nn.Dropout(dropout))
        self.head, self.rare, self.never = nn.Linear(width, 3), nn.Linear(width, 3), nn.Linear(2, 2)

    def forward(self, x, index):
        hidden = self.body(x)
        rare = index % 13 == 0
        return self.head(hidden) + self.rare(hidden) * rare[:, None] if rare.any() else self.head(hidden)


class Toy(Trainer):
    """`configs["events"]` maps an iteration to what happens after it: "name", or "name@rank"."""

    heat = 1.0  # state of its own, which the loss depends on
    seen = ()  # in this step. It is written once the step is taken, because a stop computes one more loss.

    @property
    def api_key(self):
        """So that a test may give a secret with --set."""
        return self.configs.get("api_key")

    def compute_loss(self, batch):
        if "seen" in self.configs and self.model.training:
            row = {"iter": self.num_iterations, "index": batch["index"].tolist(), "x": batch["x"][:, 0].tolist()}
            self.seen = [*self.seen, row]
        scores = self.model(batch["x"], batch["index"])
        self.log("accuracy", scores.argmax(1) == batch["y"])
        return {
            "fit": nn.functional.cross_entropy(scores, batch["y"]),
            "size": 0.01 * self.heat * scores.square().mean(),
        }

    def eval_step(self, batch):
        self.happen(f"eval {self.num_iterations}")
        scores = self.model(batch["x"], batch["index"])
        loss = nn.functional.cross_entropy(scores, batch["y"], reduction="none")
        return {"loss": loss, "accuracy": scores.argmax(1) == batch["y"]}

    def after_step(self):
        self.heat *= 0.9
        if self.seen:
            with Path(self.configs["seen"]).open("a") as file:
                file.write("".join(json.dumps(row) + "\n" for row in self.seen))
            self.seen = ()
        time.sleep(self.configs.get("nap", 0))
        self.happen(self.num_iterations)

    def happen(self, moment):
        event, _, rank = self.configs.get("events", {}).get(moment, "").partition("@")
        if event and int(rank or 0) == self.rank:
            if event.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, event))
            else:
                EVENTS[event]()

    def state_dict(self):
        return {"heat": self.heat}

    def load_state_dict(self, state):
        self.heat = state["heat"]


class Drawing(Toy):
    def eval_step(self, batch):
        save_grid(torch.rand(1, 3, 48, 48), 1, self.eval_dir / "picture.png")
        return super().eval_step(batch)


class Predicting(Toy):
    """$KILL_AT is the number of the batch at which its process is killed."""

    def predict_step(self, batch):
        if str(self._run.state.current.batch.number) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        scores = self.model(batch["x"], batch["index"])
        return {"own": batch["index"], "drawn": scores + torch.rand(scores.shape), "large": scores.repeat(1, 400)}


class Crash(Exception):
    pass


def crash():
    raise Crash("the user's own bug")


def hang_in_python():
    time.sleep(600)


def hang_holding_the_gil():
    re.fullmatch(r"(a+)+b", "a" * 64)


EVENTS = {"crash": crash, "hang": hang_in_python, "hog": hang_holding_the_gil, "vanish": lambda: os._exit(7)}


def config(out_dir=None, **changes):
    """`train__iters=5` stands for `--set train.iters=5`, with any value."""
    configs = {
        "seed": 3,
        "model": {"name": Net},
        "data": {"train": {"name": Points, "size": 60}, "evaluate": {"val": {"name": Points, "size": 25}}},
        "optim": {"name": "AdamW", "lr": 0.02, "warmup": 2, "scheduler": {"name": "cosine"}, "clip_grad_norm": 1.0},
        "train": {"batch_size": 24, "iters": 12, "log_every": 1},
        "checkpoint": {"every": 4},
        "eval": {"every": 3, "batch_size": 8, "monitor": "val/loss"},
        "params_hash": {"ignore": ["events", "nap", "seen"]},  # so that they excuse nothing in the resume check
    }
    for key, value in changes.items():
        configs = node = apply_overrides(configs, [f"{key.replace('__', '.')}=0"])
        *parents, last = key.split("__")
        for parent in parents:
            node = node[parent]
        node[last] = value
    return configs | ({"out_dir": str(out_dir)} if out_dir else {})


def train(out_dir, trainer=Toy, **changes):
    """Train in this process, as a script would. Returns the exit status that it would end with."""
    try:
        trainer(config(out_dir, **changes)).train()
    except SystemExit as stop:
        return stop.code
    except Crash:
        return 1
    return 0


PROBED = 2 * 32  # the reads with which each launch fingerprints a dataset of 32 samples or more


def resume(out_dir, trainer=Toy, **changes):
    return train(out_dir, trainer, trainer_mode="train_resume", **changes)
