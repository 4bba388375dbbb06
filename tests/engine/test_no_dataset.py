"""Training whose loss draws its own points, and differentiates the model with respect to them."""

import pytest
import torch
from torch import nn

from framework import Trainer, UsageError
from tests.support import files
from tests.support.groups import in_group

pytestmark = pytest.mark.oldest


class Slope(Trainer):
    def build_model(self):
        return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def slope(self, x):
        return torch.autograd.grad(self.model(x.requires_grad_()).sum(), x, create_graph=True)[0]

    def compute_loss(self, batch):
        return (self.slope(torch.rand(len(batch), 1)) - 1).square().mean()

    def predict_step(self, batch):
        return {"slope": self.slope(torch.zeros(len(batch), 1))}


def make(folder, train, **more):
    return Slope({"data": {"train": None}, "train": train, "out_dir": folder, "optim": {"lr": 0.05}, **more})


def train(folder, train, **more):
    make(folder, train, **more).train()


def test_the_defaults_save_and_evaluate_once_in_a_short_run(tmp_path):
    train(tmp_path, {"iters": 200})
    assert list(files.checkpoints(tmp_path)) == [200]
    assert files.curve(tmp_path, "val/loss") == {200: pytest.approx(0, abs=1e-2)}


def test_an_evaluation_and_a_prediction_may_differentiate(tmp_path):
    trainer = make(tmp_path, {"iters": 1, "batch_size": 5})
    assert trainer.evaluate() == trainer.evaluate()  # the first has tried without gradients, and draws alike
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    assert len(trainer.write_predictions()["val"].read_text().splitlines()) >= 5


def test_the_bits_stay_on_other_process_counts(tmp_path):
    settings = {"iters": 6, "batch_size": 10, "micro_batch_size": 3, "bitwise": True}
    train(tmp_path / "one", settings)
    in_group(3, train, tmp_path / "moved", settings, pause_at=2)
    train(tmp_path / "moved", settings)
    files.assert_same_state(tmp_path / "moved", tmp_path / "one")
    assert "Resume check passed" in files.log(tmp_path / "moved")


def test_a_training_set_that_is_only_forgotten_is_refused_and_so_are_epochs(tmp_path):
    with pytest.raises(UsageError, match='say so with "data"'):
        make(tmp_path, {"iters": 1, "batch_size": 1}, data={})
    with pytest.raises(UsageError, match="cannot count in epochs"):
        train(tmp_path, {"epochs": 1})
