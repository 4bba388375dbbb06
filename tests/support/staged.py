"""Stages of the toy task that change all that a stage may."""

from tests.support import toy
from tests.support.groups import in_group

FIRST, SECOND = {"name": toy.Points, "size": 60}, {"name": toy.Points, "size": 35}
MIXED = {"name": "concat", "datasets": [SECOND, FIRST], "weights": [1, 2]}
STAGES = [
    {"iters": 5, "optim": {"freeze": "body"}},
    {
        "epochs": 1.5,
        "optim": {"freeze": [], "lr": 0.01, "groups": [{"match": "body", "lr_scale": 0.5}], "scheduler": "linear"},
        "train": {"batch_size": 32, "callbacks": [{"name": "swa", "start": 6, "every": 2, "batch_norm_steps": 2}]},
        "data": {"train": MIXED},
    },
    {"iters": 4, "optim": {"name": "SGD", "lr": 0.05, "momentum": 0.9}, "data": {"train": FIRST}},
]
ENDS = [5, 10, 14]


def config(out_dir=None, stages=STAGES, **changes):
    return toy.config(out_dir, train__stages=stages, **changes)


def train(out_dir, stages=STAGES, trainer=toy.Toy, **changes):
    return toy.train(out_dir, trainer, train__stages=stages, **changes)


def resume(out_dir, stages=STAGES, **changes):
    return train(out_dir, stages, trainer_mode="train_resume", **changes)


def resume_on(ranks, out_dir, **changes):
    assert in_group(ranks, resume, out_dir, **changes) == [0] * ranks
