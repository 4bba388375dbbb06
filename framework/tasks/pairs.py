"""What the tasks on `(input, target)` pairs share: the keys `criterion` and `metrics`, and checks of the samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from framework.errors import UsageError, abridge
from framework.registry import Factories, build_function, subclasses_in
from framework.tasks.table_entries import check_same_order, check_targets_are_hidden
from framework.torch_compat import LossModule
from framework.trainer import Trainer


def as_pair(batch: Any, task: str = "classification") -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        hint = (
            ' Give a table its columns, like "inputs": ["a", "b"], "targets": "y".'
            if isinstance(batch, Mapping)
            else ""
        )
        raise UsageError(f"For {task}, each sample of a dataset should be a pair: (input, target).{hint}")
    return batch[0], batch[1]


def check_tables(trainer: Trainer, has_own_loss: bool) -> None:
    """A loss of the user's own may hide some inputs from the model."""
    data = trainer.settings.data
    if trainer.settings.trainer_mode != "predict" or not data.predicted_splits:
        check_same_order(data.train, data.splits, "data.evaluate")
    if not has_own_loss:
        check_targets_are_hidden({"train": data.train, "evaluate": data.splits})


def criterion_of(spec: Any) -> Callable[..., torch.Tensor]:
    if isinstance(spec, Mapping):  # torch wants tensors for these, and --set can only give lists
        lists = [key for key in ("weight", "pos_weight") if isinstance(spec.get(key), list | tuple)]
        spec = {**spec, **{key: torch.tensor(spec[key], dtype=torch.float32) for key in lists}}
    criterion = build_function(spec, "criterion", 2, known=subclasses_in(nn, LossModule))
    if getattr(criterion, "reduction", "mean") not in ("mean", "batchmean"):
        raise UsageError('criterion.reduction must be "mean": the means of micro-batches are what Samerun weighs.')
    return criterion


def place_criterion(trainer: Trainer, criterion: Any) -> None:
    """A module goes to the device, and its parameters train."""
    if isinstance(criterion, nn.Module):
        criterion.to(trainer.device)
        if isinstance(trainer.optimizer, torch.optim.Optimizer):
            trainer.train_criterion(criterion)


def metrics_of(specs: Any, known: Factories, example: str) -> dict[str, Any]:
    """From a list of names, or from a dict of entries like `example`."""
    if isinstance(specs, list | tuple) and all(isinstance(name, str) for name in specs):
        specs = {name.rpartition(".")[2]: name for name in specs}
    if not isinstance(specs, Mapping):
        raise UsageError(f"metrics should be a list of names, or like {example}.")
    return {name: build_function(spec, f"metrics.{name}", 2, known) for name, spec in specs.items()}


def refuse_regression_on(labels: Sequence[Any], to_classify: str) -> None:
    """`labels` are texts that were numbered in sorted order. Two words, such as "no" and "yes", may be 0 and 1."""
    if len(labels) > 2 or any(map(str.isdigit, "".join(map(str, labels)))):
        raise UsageError(
            f"The targets are text ({abridge(map(repr, labels), 4)}), so they are numbered as classes in sorted "
            "order, and a regression would learn those numbers. Store plain numbers, with no unit and a point for "
            'decimals. To regress on the rank of each label, list them in order as the dataset\'s "classes". To '
            f"classify, use {to_classify} and an output for each class."
        )
