"""Losses that span the batch, and metrics that span the set."""

import pytest
import torch
from torch import nn

from framework import Trainer, UsageError
from framework.tasks.classification import ClassificationTrainer
from tests.support import files
from tests.support.groups import in_group


def contrastive(left, right):
    return nn.functional.cross_entropy(left @ right.T, torch.arange(len(left)))


class Contrastive(Trainer):
    loss_spans_batch = True

    def build_model(self):
        return nn.Linear(4, 3)

    def build_train_data(self):
        return list(torch.randn(12, 2, 4))

    def build_eval_data(self):
        return {"val": self.train_data[:5]}

    def compute_loss(self, batch):
        return contrastive(self.all_gather(self.model(batch[:, 0])), self.all_gather(self.model(batch[:, 1])))

    def before_update(self):
        pairs = torch.stack(self.train_data)
        whole = contrastive(self.model(pairs[:, 0]), self.model(pairs[:, 1]))
        expected = torch.autograd.grad(whole, list(self.model.parameters()))
        torch.testing.assert_close([parameter.grad for parameter in self.model.parameters()], list(expected))
        self.log("whole", whole)


def train_contrastive(folder, **train):
    Contrastive({"out_dir": folder, "train": {"batch_size": 12, "iters": 3, "log_every": 1, **train}}).train()


@pytest.mark.oldest
@pytest.mark.parametrize("processes", [1, 2, 3])
def test_a_contrastive_loss_has_the_gradients_of_one_process(tmp_path, processes):
    in_group(processes, train_contrastive, tmp_path)
    assert len(whole := files.curve(tmp_path, "train/whole")) == 3
    assert files.curve(tmp_path, "train/loss") == pytest.approx(whole, rel=1e-5)


def refusal(folder, **train):
    with pytest.raises(UsageError) as caught:
        train_contrastive(folder, **train)
    return str(caught.value)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"micro_batch_size": 3}, "no accumulation"),
        ({"batch_size": 11}, "a multiple of 2"),
        (
            {"micro_batch_size": 6, "bitwise": True},
            "train.bitwise needs a loss that each micro-batch can compute alone",
        ),
    ],
)
def test_it_gets_one_equal_micro_batch_a_rank(tmp_path, train, message):
    assert message in in_group(2, refusal, tmp_path, **train)[0]


def test_gathering_needs_the_declaration(tmp_path, monkeypatch):
    monkeypatch.setattr(Contrastive, "loss_spans_batch", False)
    assert "declare loss_spans_batch" in refusal(tmp_path)


def evaluate_with_torchmetrics(folder, batch_size):
    generator = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(361, 3, generator=generator), torch.randint(2, (361,), generator=generator)
    data = torch.utils.data.TensorDataset(inputs, labels)
    metrics = {
        "auroc": {"name": "torchmetrics.AUROC", "task": "multiclass", "num_classes": 2},
        "confusion": {"name": "torchmetrics.ConfusionMatrix", "task": "multiclass", "num_classes": 2},
    }
    configs = {"out_dir": folder, "model": {"name": "Linear", "in_features": 3, "out_features": 2}, "metrics": metrics}
    configs |= {"data": {"train": data, "evaluate": {"val": data, "again": data}}, "eval": {"batch_size": batch_size}}
    trainer = ClassificationTrainer(configs | {"train": {"batch_size": 8, "iters": 1}})
    return trainer.evaluate(), trainer.model(inputs).softmax(1)[:, 1].detach(), labels


@pytest.mark.parametrize(("processes", "batch_size"), [(1, 50), (2, 50), (3, 200)])
@pytest.mark.slow
def test_torchmetrics_count_each_sample_once(tmp_path, processes, batch_size):
    for metrics, scores, labels in in_group(processes, evaluate_with_torchmetrics, tmp_path, batch_size):
        ordered_pairs = (scores[labels == 1][:, None] > scores[labels == 0]).double().mean().item()
        for split in ("val", "again"):
            assert metrics[f"{split}/auroc"] == pytest.approx(ordered_pairs, abs=1e-5)
            assert sum(metrics[f"{split}/confusion/{row}/{column}"] for row in (0, 1) for column in (0, 1)) == 361
