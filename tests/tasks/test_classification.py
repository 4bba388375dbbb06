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
