import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import TensorDataset

from framework import UsageError
from framework.tasks.classification import ClassificationTrainer
from tests.support import files

INPUTS = torch.randn(21, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(21) % 4


def trained(folder, targets=LABELS, outputs=4, **configs):
    """With a rate of zero, so that every logged figure can be worked out from the final model."""
    data = TensorDataset(INPUTS, targets)
    common = {
        "out_dir": folder,
        "model": {"name": "Linear", "in_features": 5, "out_features": outputs},
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": {"name": "SGD", "lr": 0.0},
        "train": {"batch_size": 21, "micro_batch_size": 4, "iters": 1},
    }
    trainer = ClassificationTrainer(common | configs)
    trainer.train()
    return trainer.model(INPUTS).detach(), files.summary(folder)["last"]


def assert_figures(last, loss, correct):
    for split in ("train", "val"):
        assert last[f"{split}/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert last[f"{split}/accuracy"] == pytest.approx(correct.double().mean().item())


def test_criterion_and_metrics_by_name_with_arguments(tmp_path):
    metrics = {"accuracy": "accuracy", "top2": {"name": "accuracy", "k": 2}, "peak": lambda out, _: out.amax(1)}
    scores, last = trained(tmp_path, criterion={"name": "CrossEntropyLoss", "label_smoothing": 0.2}, metrics=metrics)
    assert_figures(last, functional.cross_entropy(scores, LABELS, label_smoothing=0.2), scores.argmax(1) == LABELS)
    beaten_by = (scores > scores.gather(1, LABELS[:, None])).sum(1)
    assert last["val/top2"] == pytest.approx((beaten_by < 2).double().mean().item())
    assert last["val/peak"] == pytest.approx(scores.amax(1).mean().item())


def test_class_weights_and_ignored_targets_give_the_whole_batchs_mean(tmp_path):
    labels, weight = LABELS.masked_fill(torch.arange(21) < 6, 9), [1.0, 5.0, 0.5, 2.0]
    scores, last = trained(
        tmp_path, labels, criterion={"name": "CrossEntropyLoss", "weight": weight, "ignore_index": 9}
    )
    loss = functional.cross_entropy(scores, labels, torch.tensor(weight), ignore_index=9)
    assert_figures(last, loss, (scores.argmax(1) == labels)[6:])


@pytest.mark.parametrize("targets", [LABELS % 2, (INPUTS[:, :3] > 0).long()], ids=["binary", "multi-label"])
def test_logits_with_binary_cross_entropy(tmp_path, targets):
    scores, last = trained(tmp_path, targets, outputs=targets[0].numel(), criterion="BCEWithLogitsLoss")
    scores = scores.view_as(targets)
    assert_figures(last, functional.binary_cross_entropy_with_logits(scores, targets.float()), (scores > 0) == targets)


def test_a_split_that_lacks_a_class_folder_is_refused(tmp_path):
    for folder in ("train/cat", "train/dog", "val/dog"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / folder / "1.png")
    train, val = ({"name": "image_folder", "path": split} for split in ("train", "val"))
    with pytest.raises(UsageError, match=r"differ in \['cat'\]"):
        trained(tmp_path, data={"root": tmp_path, "train": train, "evaluate": {"val": val}})
    joined = {"name": "concat", "datasets": [{"name": "subset", "dataset": train}, val]}
    with pytest.raises(UsageError, match="the parts of the training set differ"):
        trained(tmp_path, data={"root": tmp_path, "train": joined})


def test_torchmetrics_get_probabilities_and_no_ignored_targets(tmp_path):
    auroc = {"auroc": {"name": "torchmetrics.AUROC", "task": "binary"}}
    scores, last = trained(
        tmp_path, LABELS % 2, 1, criterion="BCEWithLogitsLoss", metrics=auroc, eval={"batch_size": 1}
    )
    assert last["val/auroc"] == pytest.approx((scores[1::2] > scores[::2].T).double().mean().item())

    f1 = {"f1": {"name": "torchmetrics.F1Score", "task": "multiclass", "num_classes": 4}}
    scores, last = trained(tmp_path, criterion={"name": "CrossEntropyLoss", "ignore_index": 0}, metrics=f1)
    assert last["val/f1"] == pytest.approx((scores.argmax(1) == LABELS)[LABELS != 0].double().mean().item())


def test_targets_of_minus_100_are_refused_until_the_entry_names_them(tmp_path):
    labels = LABELS.masked_fill(torch.arange(21) < 6, -100)
    with pytest.raises(UsageError, match='"ignore_index": -100'):
        trained(tmp_path / "unnamed", labels)
    scores, last = trained(tmp_path / "named", labels, criterion={"name": "CrossEntropyLoss", "ignore_index": -100})
    assert_figures(last, functional.cross_entropy(scores, labels), (scores.argmax(1) == labels)[6:])


# Regression

VALUES = 3 * INPUTS[:, 0]
SQUARED_ERRORS = {
    "built in": "MSELoss",
    "functional": functional.mse_loss,
    "subclass": type("Own", (torch.nn.MSELoss,), {})(),
    "by hand": lambda outputs, targets: (targets.to(outputs) - outputs).square().mean(),
    "in terms": lambda outputs, targets: (outputs**2 - 2 * outputs * targets + targets**2).mean(),
    "flattening": lambda outputs, targets: functional.mse_loss(outputs.flatten(), targets.flatten()),
    "squeezing": lambda outputs, targets: (outputs.flatten() - targets).square().mean(),
}


@pytest.mark.parametrize("criterion", SQUARED_ERRORS.values(), ids=SQUARED_ERRORS)
@pytest.mark.parametrize("targets_are_a_column", [False, True])
def test_one_target_a_sample_meets_one_output_a_sample(tmp_path, criterion, targets_are_a_column):
    model = torch.nn.Sequential(torch.nn.Linear(5, 1), torch.nn.Flatten(0 if targets_are_a_column else 1))
    metrics = {
        "plain": lambda outputs, targets: (outputs - targets).abs().mean(),
        "flat": lambda outputs, targets: (outputs.flatten() - targets).abs().mean(),
        "object": {"name": "torchmetrics.MeanAbsoluteError"},
    }
    targets = VALUES[:, None] if targets_are_a_column else VALUES
    outputs, last = trained(tmp_path, targets, model=model, criterion=criterion, metrics=metrics)
    errors = outputs.flatten() - VALUES
    assert [last["train/loss"], last["val/loss"]] == pytest.approx([errors.square().mean().item()] * 2, rel=1e-5)
    assert [last[f"val/{name}"] for name in metrics] == pytest.approx([errors.abs().mean().item()] * 3, rel=1e-5)


def test_a_criterion_that_pairs_samples_on_purpose_still_does(tmp_path):
    def ranking(outputs, targets):
        return ((outputs - outputs.flatten()) * (targets[:, None] - targets).sign()).mean()

    outputs, last = trained(tmp_path, VALUES, 1, criterion=ranking, metrics=[], train={"batch_size": 21, "iters": 1})
    assert last["train/loss"] == pytest.approx(ranking(outputs, VALUES).item(), rel=1e-4)


@pytest.mark.parametrize("criterion", ["L1Loss", lambda outputs, targets: functional.l1_loss(outputs, targets)])
def test_other_shapes_that_would_broadcast_are_refused(tmp_path, criterion):
    with pytest.raises(UsageError, match=r"outputs have shape \(\d+, 4\) and the targets \(\d+, 1\)"):
        trained(tmp_path, VALUES[:, None], criterion=criterion, metrics=[])


def regress_on(folder, labels, criterion, **options):
    np.save(folder / "x.npy", INPUTS.numpy())
    np.save(folder / "y.npy", np.resize(labels, 21))
    entry = {"name": "npy", "inputs": "x.npy", "targets": "y.npy", **options}
    data = {"root": folder, "train": entry, "evaluate": {"val": entry}}
    return trained(folder / "run", outputs=1, data=data, criterion=criterion, metrics=[])


@pytest.mark.parametrize(
    ("labels", "criterion"),
    [
        (["5%", "10%", "95%"], "MSELoss"),
        (["1,5", "2,5"], "HuberLoss"),
        (["$3", "$20", "$1"], SQUARED_ERRORS["by hand"]),
        (["5 kg", "10 kg"], "HuberLoss"),
        (["3 days", "20 days", "1 day"], SQUARED_ERRORS["by hand"]),
    ],
)
def test_a_regression_on_text_is_refused(tmp_path, labels, criterion):
    with pytest.raises(UsageError, match=r"The targets are text .* Store plain numbers"):
        regress_on(tmp_path, labels, criterion)


@pytest.mark.parametrize(
    ("labels", "options"), [(["no", "yes"], {}), (["low", "mid", "high"], {"classes": ["low", "mid", "high"]})]
)
def test_a_regression_on_two_words_or_on_listed_ranks(tmp_path, labels, options):
    outputs, last = regress_on(tmp_path, labels, "MSELoss", **options)
    expected = (outputs.flatten() - torch.arange(21) % len(labels)).square().mean()
    assert last["val/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_regression_on_the_names_of_folders_is_refused(tmp_path):
    for age in ("9", "18", "65"):
        (tmp_path / age).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / age / "1.png")
    with pytest.raises(UsageError, match=r"The targets are text \('18', '65', '9'\)"):
        trained(tmp_path / "run", data={"root": tmp_path, "train": {"name": "image_folder"}}, criterion="L1Loss")
