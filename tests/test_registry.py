"""A registered name beats a built-in one of its kind, and leaves those of other kinds alone."""

import pytest
import torch
from torch import nn

from framework import UsageError, register, registry
from framework.tasks.classification import ClassificationTrainer
from tests.support import files, toy


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_components", {})
    registry._say_built_in_is_used.cache_clear()


def cosine_loss(scores, targets):
    return 1 - torch.cosine_similarity(scores, nn.functional.one_hot(targets, 3).float()).mean()


class CosineLoss(nn.Module):
    def __init__(self, margin=0.0):
        super().__init__()

    def forward(self, scores, targets):
        return cosine_loss(scores, targets)


def classify(folder, criterion):
    configs = {
        "model": {"name": "Linear", "in_features": 2, "out_features": 3},
        "data": {"train": [(torch.ones(2) * n, n % 3) for n in range(8)]},
        "criterion": criterion,
        "optim": {"lr": 0.1, "scheduler": {"name": "cosine", "min_lr": 0.01}},
        "train": {"batch_size": 4, "iters": 4, "log_every": 1},
        "out_dir": folder,
    }
    ClassificationTrainer(configs).train()


@pytest.mark.parametrize("loss", [cosine_loss, CosineLoss])
def test_a_loss_named_cosine_leaves_the_scheduler_alone(tmp_path, loss):
    classify(tmp_path / "unnamed", loss)
    register("cosine")(loss)
    classify(tmp_path / "named", "cosine")
    assert files.rows(tmp_path / "named") == files.rows(tmp_path / "unnamed")
    assert "optim.scheduler uses the built-in 'cosine'" in files.log(tmp_path / "named")


def test_a_scheduler_named_cosine_beats_ours(tmp_path):
    register("cosine")(lambda opt, total_steps: torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.5))
    toy.train(tmp_path, optim__warmup=None)
    assert set(files.curve(tmp_path, "train/lr").values()) == {0.01}


def test_a_scheduler_named_cosine_that_lacks_an_argument_is_not_passed_over(tmp_path):
    register("cosine")(lambda optimizer, cycles: None)
    with pytest.raises(UsageError, match=r"optim\.scheduler\.cycles is missing"):
        toy.train(tmp_path)


def test_a_model_beats_one_of_torch():
    register("Identity")(toy.Net)
    assert isinstance(registry.build("Identity"), toy.Net)
