"""Matching other people's names for a metric to ours."""

import pytest

from framework.search.specs.metric_names import fitting

LOGGED = ["train/loss", "train/accuracy", "train/lr", "val/loss", "val/accuracy", "val/f1", "val/bbox/mAP", "test/loss"]
MEANINGS = {
    "val/loss": "val_loss val-loss val.loss valLoss Val_Loss valid_loss validation_loss eval_loss eval/loss dev_loss "
    "Loss/val val_loss_epoch epoch/val_loss best_val_loss",
    "val/accuracy": "val_acc val/acc validation/accuracy val_Accuracy accuracy_valid",
    "train/loss": "train_loss training_loss Loss/train",
    "val/f1": "f1 eval/f1 val_f1_score",
    "val/bbox/mAP": "val_bbox_map bbox/mAP",
    "test/loss": "test_loss",
    "": "test_acc val_loss_std neg_val_loss -val_loss val_lr val_los val best _ val_map_bbox",
}


@pytest.mark.parametrize("ours", MEANINGS)
def test_names_that_have_one_meaning_or_none(ours):
    names = MEANINGS[ours].split()
    assert {name: fitting(name, LOGGED) for name in names} == {name: ours.split() for name in names}


@pytest.mark.parametrize(
    ("name", "logged", "fits"),
    [
        ("loss", LOGGED, ["test/loss", "train/loss", "val/loss"]),
        ("acc", LOGGED, ["train/accuracy", "val/accuracy"]),
        ("loss", ["train/loss"], ["train/loss"]),
        ("val_loss", ["train/loss", "test/loss"], []),
        ("val_loss", ["val/loss", "val/val_loss"], ["val/loss", "val/val_loss"]),
        ("eval_loss", ["val/loss", "dev/loss"], ["dev/loss", "val/loss"]),
        ("eval_loss", ["val/loss", "eval/loss"], ["eval/loss"]),
        ("val/acc", ["val/acc", "val/Acc", "val/accuracy"], ["val/acc"]),
        ("val_accuracy", ["validation/acc"], ["validation/acc"]),
        ("valid_score", ["val/score", "val/best"], ["val/score"]),
        ("ood_loss", ["val/loss", "ood/loss"], ["ood/loss"]),
    ],
)
def test_the_closest_spelling_counts_and_a_tie_gives_all(name, logged, fits):
    assert fitting(name, logged) == fits
