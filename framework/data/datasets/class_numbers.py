"""A batch's targets in the form that torch's losses over classes want. Those that torch takes as they are stay so."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework.errors import UsageError

_WITH_SOFT_TARGETS = (nn.CrossEntropyLoss, functional.cross_entropy)
_WITHOUT = (nn.NLLLoss, functional.nll_loss, nn.MultiMarginLoss, functional.multi_margin_loss)


def as_class_numbers(targets: Any, outputs: Any, criterion: Any) -> Any:
    """From whole floats, from a column, or from one-hot rows."""
    kind = kind_of(criterion)
    if kind not in (*_WITH_SOFT_TARGETS, *_WITHOUT) or outputs.ndim != 2 or outputs.shape[1] == 1:
        return targets
    if targets.shape != outputs.shape:
        return from_column(targets)
    if kind in _WITH_SOFT_TARGETS and targets.is_floating_point():
        return targets
    if (((targets != 0).sum(1) != 1) | (targets.sum(1) != 1)).any():
        raise UsageError(
            "The targets have a column for each class, and are not one-hot. For several labels a sample, set criterion "
            'to "BCEWithLogitsLoss". For soft labels, store floats and use "CrossEntropyLoss".'
        )
    ignored = getattr(criterion, "ignore_index", -100)
    if getattr(criterion, "weight", None) is not None or 0 <= ignored < outputs.shape[1]:
        # A batch is weighed before the model runs, when its rows cannot yet be told from sequences of labels.
        raise UsageError(
            'Class weights and ignore_index need class numbers, and the targets are one-hot. Add "classes", with a '
            "name for each column, to the hdf5 or npy entry, or store the numbers."
        )
    return targets.long().argmax(1)


def from_column(targets: Tensor) -> Tensor:
    """Class numbers, if there is one target a sample."""
    if targets.shape[1:] not in ((), (1,)) or (targets.ndim == 1 and not targets.is_floating_point()):
        return targets
    if targets.is_floating_point() and (odd := targets.frac() != 0).any():
        raise UsageError(
            f"The target {targets[odd][0].item():g} is not a class number. For a regression, set criterion to a loss "
            'such as "MSELoss".'
        )
    return targets.flatten().to(torch.int64)


def count_as_class_numbers(targets: Tensor, criterion: Any) -> Tensor:
    """The same before there are outputs, as far as the weight of a batch depends on it."""
    return from_column(targets) if kind_of(criterion) in (nn.CrossEntropyLoss, nn.NLLLoss) else targets


def kind_of(criterion: Any) -> Any:
    """Exactly: a subclass may want its targets otherwise."""
    return type(criterion) if isinstance(criterion, nn.Module) else getattr(criterion, "func", criterion)
