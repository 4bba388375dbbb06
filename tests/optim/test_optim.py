import math

import numpy as np
import pytest
import torch
from torch import nn

from framework import Trainer, UsageError
from framework.engine import training
from framework.optim import building
from tests.support import files, toy
from tests.support.groups import in_group

pytestmark = pytest.mark.oldest

SCHEDULERS = [
    {"name": "cosine", "min_lr": 1e-3},
    {"name": "linear", "min_lr": 1e-3},
    {"name": "wsd", "decay": 0.75, "shape": "1-sqrt"},
    {"name": "StepLR", "step_size": 3},
    {"name": "MultiStepLR", "milestones": [2, 7]},
    {"name": "ExponentialLR", "gamma": 0.9},
    {"name": "LinearLR", "total_iters": 8},
    {"name": "ConstantLR", "total_iters": 6},
    {"name": "PolynomialLR", "total_iters": 10},
    {"name": "CosineAnnealingLR"},
    {"name": "CosineAnnealingWarmRestarts", "T_0": 3},
    {"name": "OneCycleLR", "max_lr": 0.1},
    {"name": "CyclicLR", "base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3},
    {"name": "LambdaLR", "lr_lambda": lambda step: np.cos(step / 10)},
    {"name": "MultiplicativeLR", "lr_lambda": lambda step: 0.9},
    {"name": "SequentialLR", "schedulers": [{"name": "LinearLR"}, {"name": "cosine"}], "milestones": [6]},
    {
        "name": "ChainedScheduler",
        "schedulers": [{"name": "ConstantLR", "total_iters": 5}, {"name": "ExponentialLR", "gamma": 0.9}],
    },
]


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=lambda scheduler: scheduler["name"])
@pytest.mark.slow
def test_every_scheduler_resumes_and_takes_a_change(tmp_path, scheduler):
    common = {"optim__scheduler": scheduler, "eval": False, "checkpoint__every": None}
    changed = {"optim__lr": 0.05, "optim__weight_decay": 0.3, "train__iters": 15}
    toy.train(tmp_path / "unbroken", **common)
    toy.train(tmp_path / "changed from the start", **common, **changed)
    for name, changes in (("resumed", {}), ("changed", changed)):
        toy.train(tmp_path / name, **common, events={5: "SIGTERM"})
        toy.resume(tmp_path / name, **common, **changes, events={9: "SIGTERM"})
        toy.resume(tmp_path / name, **common, **changes)

    files.assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert [files.log(tmp_path / name).count("Replaying") for name in ("resumed", "changed")] == [0, 1]
    rates, expected = (files.curve(tmp_path / name, "train/lr") for name in ("changed", "changed from the start"))
    assert [rates[n] for n in range(6, 16)] == [expected[n] for n in range(6, 16)]
    assert files.load(tmp_path / "changed")["optimizer"]["param_groups"][0]["weight_decay"] == 0.3


def test_warm_up_then_a_cosine_to_the_end_of_the_run(tmp_path):
    toy.train(tmp_path, train__epochs=4, optim__warmup="1.5ep", optim__scheduler={"name": "cosine", "min_lr": 0.002})
    expected = [0.005, 0.01, 0.015, 0.02] + [0.002 + 0.009 * (1 + math.cos(math.pi * n / 6)) for n in range(6)]
    assert list(files.curve(tmp_path, "train/lr").values()) == pytest.approx(expected)


class Fit(Trainer):
    def build_model(self):
        sparse = self.configs["optim"]["name"] == "SparseAdam"
        return nn.Embedding(8, 2, sparse=sparse)

    def build_train_data(self):
        return list(range(8))

    def compute_loss(self, batch):
        return (self.model(batch) - 1).square().mean()


def fit(out_dir, name, **options):
    train = {"batch_size": 8, "iters": 4, "log_every": 1}
    Fit({"out_dir": out_dir, "optim": {"name": name, **options}, "train": train}).train()
    return files.curve(out_dir, "train/loss")


@pytest.mark.parametrize("options", [{"name": "LBFGS", "max_iter": 2, "lr": 0.1}, {"name": "SparseAdam", "lr": 0.1}])
def test_closures_and_sparse_gradients_work_on_two_processes(tmp_path, options):
    assert in_group(2, fit, tmp_path / "two", **options)[0] == pytest.approx(fit(tmp_path / "one", **options), rel=1e-4)


def test_gradients_are_clipped_by_value(tmp_path):
    fit(tmp_path, "SGD", lr=1.0, clip_grad_value=1e-3)
    moved = files.load(tmp_path, 4)["model"]["weight"] - files.load(tmp_path, 3)["model"]["weight"]
    torch.testing.assert_close(moved.abs(), torch.full((8, 2), 1e-3))


def rates(folder, scheduler, **changes):
    toy.train(folder, optim={"name": "SGD", "lr": 0.1, "scheduler": scheduler}, eval=False, **changes)
    return files.curve(folder, "train/lr")


def in_sequence(milestone, length):
    parts = [{"name": "LinearLR", "total_iters": length}, {"name": "CosineAnnealingWarmRestarts", "T_0": length}]
    return {"name": "SequentialLR", "schedulers": parts, "milestones": [milestone]}


@pytest.mark.parametrize(
    ("with_units", "in_steps", "changes"),
    [
        (
            {"name": "MultiStepLR", "milestones": ["1ep", 7, "240sap"]},
            {"name": "MultiStepLR", "milestones": [3, 7, 10]},
            {},
        ),
        (in_sequence("2ep", "48sap"), in_sequence(5, 2), {}),
        (
            {"name": "StepLR", "step_size": "1ep"},
            {"name": "StepLR", "step_size": 5},
            {"optim__warmup": 1, "train__batch_size": {0: 60, 60: 12}},
        ),
    ],
)
def test_a_schedulers_step_counts_take_units(tmp_path, with_units, in_steps, changes):
    expected = rates(tmp_path / "steps", in_steps, **changes)
    assert rates(tmp_path / "units", with_units, **changes) == expected and len(set(expected.values())) > 2


FALLING = {"name": "LinearLR", "start_factor": 1.0, "end_factor": 0.0}


def sequence(first, second):
    return {"name": "SequentialLR", "milestones": [4], "schedulers": [first, second]}


@pytest.mark.parametrize(
    ("scheduler", "factor"),
    [
        (FALLING, lambda n: 1 - n / 12),
        (FALLING | {"name": torch.optim.lr_scheduler.LinearLR}, lambda n: 1 - n / 12),
        (FALLING | {"total_iters": 5}, lambda n: max(1 - n / 5, 0)),
        ({"name": "PolynomialLR", "power": 2}, lambda n: (1 - n / 12) ** 2),
        (sequence({"name": "ConstantLR", "factor": 0.5}, FALLING), lambda n: 0.5 if n < 4 else (12 - n) / 8),
        (sequence("linear", {"name": "wsd", "decay": 4}), lambda n: 1 - n / 4 if n < 4 else min((12 - n) / 4, 1)),
        (
            {"name": "ChainedScheduler", "schedulers": [{"name": "ExponentialLR", "gamma": 0.9}, "linear"]},
            lambda n: (1 - n / 12) * 0.9**n,
        ),
        (sequence("LinearLR", "PolynomialLR"), lambda n: 1 / 3 + n / 6 if n < 4 else (12 - n) / 8),
        (
            {"name": "ChainedScheduler", "schedulers": [FALLING, {"name": "ExponentialLR", "gamma": 0.9}]},
            lambda n: (1 - n / 12) * 0.9**n,
        ),
    ],
)
def test_a_length_that_is_left_out_is_that_of_the_run_or_the_stage(tmp_path, scheduler, factor):
    assert list(rates(tmp_path, scheduler).values()) == pytest.approx([0.1 * factor(n) for n in range(12)])


@pytest.mark.parametrize(
    "scheduler",
    ["LinearLR", {"name": "ConstantLR", "factor": 0.1}, sequence("ConstantLR", FALLING), sequence(FALLING, "LinearLR")],
)
def test_a_warm_up_needs_a_length(tmp_path, scheduler):
    with pytest.raises(UsageError, match=r"optim\.scheduler.* total_iters"):
        rates(tmp_path, scheduler)


@pytest.mark.parametrize("scheduler", ["LinearLR", FALLING, sequence("ConstantLR", "PolynomialLR")])
def test_a_run_that_began_with_torchs_lengths_keeps_them(tmp_path, monkeypatch, scheduler):
    with monkeypatch.context() as as_in_0_2_0:
        as_in_0_2_0.setattr(building, "_OF_FIVE_STEPS", ())
        as_in_0_2_0.setattr(training, "check_config", lambda *_: None)
        rates(tmp_path / "unbroken", scheduler)
        rates(tmp_path / "stored", scheduler, events={3: "SIGTERM"})
    for events in ({7: "SIGTERM"}, {}):
        rates(tmp_path / "stored", scheduler, events=events, trainer_mode="train_resume", train__on_deviation="stop")
    files.assert_same_run(tmp_path / "stored", tmp_path / "unbroken")


def test_a_function_that_returns_one_of_torchs_optimizers(tmp_path):
    def plain(parameters, lr):
        return torch.optim.SGD(parameters, lr=lr)

    toy.train(tmp_path / "function", optim={"name": plain, "lr": 0.1})
    toy.train(tmp_path / "class", optim={"name": "SGD", "lr": 0.1, "fused": False})
    files.assert_same_bits(files.load(tmp_path / "function")["model"], files.load(tmp_path / "class")["model"])
